//! The kubelet is still in an earlier step, or cannot take its last.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::stays;
use crate::support::api;
use crate::support::pod::Pod;
use crate::support::shell::sh;
use crate::support::spec::{IMAGE, Spec};
use crate::support::wait::until;

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";

/// A registry with one image, whose config comes at a byte a second until the registry is dropped.
struct Registry {
    image: String,
    is_up: Arc<()>,
}

impl Registry {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let image = format!("localhost:{}/slow:1", listener.local_addr().unwrap().port());
        let is_up = Arc::new(());
        let watch = Arc::downgrade(&is_up);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let watch = watch.clone();
                thread::spawn(move || answer(client, &watch));
            }
        });
        Self { image, is_up }
    }

    fn pulled_by(&self, name: &str) -> Pod {
        let pod = Spec::secret(name)
            .container(json!({"image": self.image}))
            .create();
        until("the pull has begun", || Arc::strong_count(&self.is_up) > 1);
        pod
    }
}

fn answer(mut client: TcpStream, is_up: &Weak<()>) -> io::Result<()> {
    const KIND: &str = "application/vnd.oci.image.manifest.v1+json";
    const SIZE: usize = 1 << 20;
    let mut request = [0; 4096];
    let length = client.read(&mut request)?;
    let request = String::from_utf8_lossy(&request[..length]);
    let head = format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: {KIND}\r\n");
    if request.contains("/blobs/") {
        write!(client, "{head}Content-Length: {SIZE}\r\n\r\n")?;
        while let Some(_is_sending) = is_up.upgrade().filter(|it| Arc::strong_count(it) > 1) {
            client.write_all(b" ")?;
            thread::sleep(Duration::from_secs(1));
        }
        return Ok(());
    }
    let digest = format!("sha256:{}", "a".repeat(64));
    let config = json!({"mediaType": "application/vnd.oci.image.config.v1+json", "digest": digest, "size": SIZE});
    let manifest =
        json!({"schemaVersion": 2, "mediaType": KIND, "config": config, "layers": []}).to_string();
    let sum = sh(&format!(
        "printf %s '{manifest}' | sha256sum | cut -d' ' -f1"
    ));
    let body = if request.starts_with("GET") {
        &*manifest
    } else {
        ""
    };
    let length = manifest.len();
    write!(
        client,
        "{head}Docker-Content-Digest: sha256:{sum}\r\nContent-Length: {length}\r\n\r\n{body}"
    )
}

/// kubernetes#121435
pub fn pull_never_ends(name: &str) {
    let registry = Registry::start();
    let pod = registry.pulled_by(name);
    stays(&pod, "image-pull", &[&registry.image]);
    drop(registry);
    pod.await_gone();
}

/// kubernetes#109673: the kubelet pulls one image at a time, even one that the node has.
pub fn pull_waits_its_turn(name: &str) {
    let registry = Registry::start();
    let first = registry.pulled_by(&format!("{name}-first"));
    let pod = Spec::secret(name)
        .container(json!({"imagePullPolicy": "Always"}))
        .create();
    until("its sandbox runs", || {
        pod.succeeds("grep -qs $POD /var/lib/cni/results/*")
    });
    stays(&pod, "image-pull", &[IMAGE]);
    first.delete();
    drop(registry);
    pod.await_gone();
}

fn rule(operation: &str, resource: &str) -> Value {
    json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}])
}

/// The webhook is for the kubelet's writes of this pod alone. Nothing listens on its port.
fn goes_without_its_webhook(name: &str, operation: &str, resource: &str, kubectl: &str) {
    let script = "trap 'echo hunter2 >/dev/termination-log; exit' TERM; sleep 9999 & wait";
    let pod = Spec::secret(name).script(script).start();
    let hook = format!("{name}.example.com");
    let condition =
        format!("request.name == '{name}' && request.userInfo.username == 'system:node:node'");
    let hooks = format!("{ADMISSION}/validatingwebhookconfigurations");
    api::create(
        &hooks,
        &json!({"metadata": {"name": name}, "webhooks": [{
            "name": hook, "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": {"url": "https://127.0.0.1:1"}, "rules": rule(operation, resource),
            "matchConditions": [{"name": "one", "expression": condition}],
        }]}),
    );
    until("the webhook is in force", || {
        pod.succeeds(&format!(
            "kubectl --as system:node:node --as-group system:masters {kubectl} --dry-run=server 2>&1 | grep {hook}"
        ))
    });
    stays(&pod, "api-refusal", &[&hook]);
    assert!(
        pod.events()
            .iter()
            .all(|event| !event.message.contains("hunter2"))
    );
    api::delete(&format!("{hooks}/{name}"));
    pod.await_gone();
}

/// k-rail#122
pub fn delete_refused(name: &str) {
    goes_without_its_webhook(name, "DELETE", "pods", "delete pod $NAME");
}

/// kubernetes-client/go#33, where the webhook stops the pod's last status.
pub fn status_refused(name: &str) {
    let patch =
        r#"patch pod $NAME --subresource status --type merge -p '{"status": {"message": "m"}}'"#;
    goes_without_its_webhook(name, "UPDATE", "pods/status", patch);
}
