//! The commands that answers suggest. Operators paste them, so one whose words a shell could read is left out, and one
//! that removes something names its UID, since a new object can have the same name by then.

use std::path::Path;

use serde_json::{Value, json};

use crate::object::Object;
use planner::model::{Mode, is_plain_word, steers_a_terminal};

/// Writes commands for the cluster that was asked.
#[derive(Clone, Debug, Default)]
pub struct Kubectl {
    flags: String,
}

impl Kubectl {
    /// Every command gets the flags that the operator has typed.
    pub fn new(kubeconfig: Option<&Path>, context: Option<&str>) -> Self {
        let kubeconfig = kubeconfig.map(Path::to_string_lossy);
        Self::default()
            .with_flag("kubeconfig", kubeconfig.as_deref())
            .with_flag("context", context)
    }

    fn with_flag(mut self, flag: &str, value: Option<&str>) -> Self {
        if let Some(value) = value {
            let word = if is_plain_word(value) {
                value.into()
            } else {
                let value = value.replace(steers_a_terminal, " ");
                format!("'{}'", value.replace('\'', r"'\''"))
            };
            self.flags += &format!(" --{flag} {word}");
        }
        self
    }

    /// `kubectl VERB NAME -n NAMESPACE`, where `verb` is no text from the cluster.
    pub fn on(&self, verb: &str, namespace: &str, name: &str) -> Option<String> {
        let within = match namespace {
            "" => String::new(),
            _ => format!(" -n {namespace}"),
        };
        (!name.is_empty() && are_plain([namespace, name]))
            .then(|| format!("kubectl {verb} {name}{within}{}", self.flags))
    }

    pub fn explain(&self, kind: &str, object: &Value) -> Option<String> {
        let target = format!("{kind}/{}", object.name());
        self.on("janitor explain", object.namespace(), &target)
    }

    pub fn free(&self, namespace: &str, name: &str, mode: Mode) -> Option<String> {
        let force = if mode == Mode::Force { " --force" } else { "" };
        Some(self.on("janitor free", namespace, name)? + force)
    }

    pub fn taint_out_of_service(&self, node: &str) -> Option<String> {
        let taint = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute";
        Some(format!("{} {taint}", self.on("taint node", "", node)?))
    }

    /// The patch fails if the finalizers have changed since they were read.
    pub fn remove_finalizer(&self, kind: &str, object: &Value, finalizer: &str) -> Option<String> {
        let index = object.finalizers().iter().position(|it| *it == finalizer)?;
        let path = format!("/metadata/finalizers/{index}");
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": object.uid()},
            {"op": "test", "path": path, "value": finalizer},
            {"op": "remove", "path": path},
        ]);
        let command = self.on(&format!("patch {kind}"), object.namespace(), object.name())?;
        are_plain([kind, object.uid(), finalizer])
            .then(|| format!("{command} --type json -p '{patch}'"))
    }

    /// For a finalizer in a namespace's spec, which only the `finalize` subresource can change.
    pub fn finalize(&self, namespace: &Value, finalizer: &str) -> Option<String> {
        let mut kept = namespace.texts("/spec/finalizers");
        kept.retain(|it| *it != finalizer);
        let name = namespace.name();
        let version = namespace.text("/metadata/resourceVersion");
        let others = namespace.finalizers();
        let body = json!({
            "apiVersion": "v1", "kind": "Namespace", "spec": {"finalizers": kept},
            "metadata": {"name": name, "resourceVersion": version, "finalizers": others},
        });
        let path = format!("/api/v1/namespaces/{name}/finalize");
        are_plain(kept.into_iter().chain(others).chain([name, version]))
            .then(|| self.raw("replace", &path, &body))
    }

    /// `kubectl delete --force` cannot name a UID.
    pub fn force_delete(&self, pod: &Value) -> Option<String> {
        let body = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid()}});
        let path = format!("/api/v1/namespaces/{}/pods/{}", pod.namespace(), pod.name());
        are_plain([&path, pod.uid()]).then(|| self.raw("delete", &path, &body))
    }

    fn raw(&self, verb: &str, path: &str, body: &Value) -> String {
        format!(
            "echo '{body}' | kubectl {verb} --raw {path} -f -{}",
            self.flags
        )
    }

    /// A command that a node has published: simple commands of plain words, joined by `; `.
    pub fn published(&self, command: &str) -> Option<String> {
        let checked = |simple: &str| {
            let mut words = simple.split([' ', '=']);
            let flags = match simple.starts_with("kubectl ") {
                true => self.flags.as_str(),
                false => "",
            };
            words
                .all(|word| is_plain_word(word.trim_start_matches('-')))
                .then(|| format!("{simple}{flags}"))
        };
        let all: Option<Vec<_>> = command.split("; ").map(checked).collect();
        Some(all?.join("; "))
    }
}

fn are_plain<'a>(words: impl IntoIterator<Item = &'a str>) -> bool {
    words.into_iter().all(is_plain_word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_word_from_the_cluster_reaches_a_shell() {
        let kubectl = Kubectl::default();
        for word in ["a'b", "$(id)", "a;b", "`id`", "a\nb", "a|b", "a>b"] {
            let object = |name, finalizer| json!({"metadata": {"name": name, "uid": "u", "finalizers": [finalizer]}});
            let commands = [
                kubectl.remove_finalizer("pod", &object("p", word), word),
                kubectl.remove_finalizer("pod", &object(word, "f"), "f"),
                kubectl.remove_finalizer(word, &object("p", "f"), "f"),
                kubectl.finalize(&object("p", word), "f"),
                kubectl.force_delete(&object(word, "f")),
                kubectl.free(word, "p", Mode::Repair),
                kubectl.published(&format!("kill {word}")),
            ];
            assert_eq!(commands, [const { None }; 7], "{word}");
        }
    }

    #[test]
    fn a_command_goes_to_the_cluster_that_was_asked() {
        let kubectl = Kubectl::default().with_flag("context", Some("it's:prod"));
        assert_eq!(
            kubectl.published("kill 7; kubectl delete pod a -n b"),
            Some(r"kill 7; kubectl delete pod a -n b --context 'it'\''s:prod'".into())
        );
    }
}
