//! A service account, and the plugin as it runs for that account.

use std::fs;

use serde_json::{Value, json};

use crate::support::api;
use crate::support::cli::Run;
use crate::support::shell::{bash, sh};
use crate::support::wait::eventually;

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

pub const READER: Account = Account("reader");
pub const FREER: Account = Account("freer");
pub const FORCER: Account = Account("forcer");

#[derive(Clone, Copy)]
pub struct Account(pub &'static str);

impl Account {
    /// It lives in `default`, so that it outlasts the namespace of its context.
    pub fn create(self, namespace: &str) {
        let accounts = "/api/v1/namespaces/default/serviceaccounts";
        api::create(accounts, &json!({"metadata": {"name": self.0}}));
        let token = api::create(
            &format!("{accounts}/{}/token", self.0),
            &json!({"spec": {}}),
        );
        let mut config: Value =
            serde_json::from_slice(&fs::read("/etc/kubernetes/admin.conf").unwrap()).unwrap();
        config["users"][0]["user"] = json!({"token": token["status"]["token"]});
        config["contexts"][0]["context"]["namespace"] = namespace.into();
        fs::write(self.kubeconfig(), config.to_string()).unwrap();
    }

    pub fn kubeconfig(self) -> String {
        format!("/run/{}.conf", self.0)
    }

    pub fn bind(self, namespace: &str, kind: &str, role: &str) {
        api::create(
            &format!("{RBAC}/namespaces/{namespace}/rolebindings"),
            &self.binding(kind, role),
        );
    }

    pub fn bind_everywhere(self, role: &str) {
        api::create(
            &format!("{RBAC}/clusterrolebindings"),
            &self.binding("ClusterRole", role),
        );
    }

    fn binding(self, kind: &str, role: &str) -> Value {
        json!({
            "metadata": {"name": format!("{}-{role}", self.0)},
            "roleRef": {"kind": kind, "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": self.0, "namespace": "default"}],
        })
    }

    pub fn run(self, script: &str) -> Run {
        let done = bash(script)
            .env("KUBECONFIG", self.kubeconfig())
            .output()
            .unwrap();
        Run {
            code: done.status.code().expect("an exit code"),
            stdout: String::from_utf8(done.stdout).unwrap(),
            stderr: String::from_utf8(done.stderr).unwrap(),
        }
    }

    /// Through kubectl, which finds the plugin.
    #[track_caller]
    pub fn expect(self, arguments: &str, code: i32, words: &[&str]) -> String {
        let run = self.run(&format!("kubectl janitor {arguments}"));
        let said = format!("{}{}", run.stdout, run.stderr);
        crate::support::node::note(&format!("{}$ kubectl janitor {arguments}\n{said}", self.0));
        assert!(
            run.code == code && words.iter().all(|word| said.contains(word)),
            "`{arguments}` should exit with {code} and say {words:?}, but exits with {}:\n{said}",
            run.code
        );
        said
    }

    #[track_caller]
    pub fn json(self, arguments: &str) -> Value {
        let run = self.run(&format!("kubectl-janitor {arguments} -o json"));
        serde_json::from_str(&run.stdout)
            .unwrap_or_else(|error| panic!("{arguments}: {error}: {run:?}"))
    }

    #[track_caller]
    pub fn await_report(self, arguments: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(|| {
            let report = self.json(arguments);
            match holds(&report) {
                true => Ok(report),
                false => Err(format!("`{arguments}` says {report}")),
            }
        })
    }

    /// Waits until `explain` has one root cause, and it is this one with `words` in it. Returns that cause.
    #[track_caller]
    pub fn await_root_cause(self, target: &str, cause: &str, words: &str) -> Value {
        let is_it = |report: &Value| {
            let roots = report["rootCauses"]
                .as_array()
                .map_or(&[][..], Vec::as_slice);
            matches!(roots, [root] if root["cause"] == cause && root.to_string().contains(words))
        };
        self.await_report(&format!("explain {target}"), is_it)["rootCauses"][0].clone()
    }
}

/// Runs a printed command, as an administrator who is root on the node.
#[track_caller]
pub fn follow(advice: &Value) -> String {
    sh(advice["command"]
        .as_str()
        .unwrap_or_else(|| panic!("no command in {advice}")))
}

/// The entry of `status` for the pod with this UID, or null.
pub fn entry<'a>(status: &'a Value, uid: &str) -> &'a Value {
    let mut pods = status["pods"].as_array().into_iter().flatten();
    pods.find(|pod| pod["uid"] == uid).unwrap_or(&Value::Null)
}

#[track_caller]
pub fn await_gone(path: &str) {
    crate::support::wait::until(&format!("{path} is gone"), || api::get(path).is_none());
}

/// Returns its path, once pods can be made in it.
pub fn create_namespace(name: &str) -> String {
    api::create("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
    let path = format!("/api/v1/namespaces/{name}");
    crate::support::wait::until("the namespace has its account", || {
        api::get(&format!("{path}/serviceaccounts/default")).is_some()
    });
    path
}
