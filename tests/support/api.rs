//! The API server, as its administrator.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, Once, RwLock};
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::WatchEvent;
use serde_json::{Value, json};

use super::TOKIO;
use super::shell::must;

pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const NODE: &str = "/api/v1/nodes/node";

static CLIENT: LazyLock<kube::Client> =
    LazyLock::new(|| TOKIO.block_on(kube::Client::try_default()).unwrap());

/// Requests wait while this is locked for writing, so that the server can restart under running scenarios.
pub static OUTAGE: RwLock<()> = RwLock::new(());

/// `None` means 404.
fn request(method: &str, path: &str, body: Option<&Value>) -> Result<Option<Value>, String> {
    let kind = if method == "PATCH" {
        "application/merge-patch+json"
    } else {
        "application/json"
    };
    let request = http::Request::builder()
        .method(method)
        .uri(path)
        .header("content-type", kind);
    let request = request
        .body(body.map(Value::to_string).unwrap_or_default().into_bytes())
        .unwrap();
    let client = &*CLIENT;
    let _no_outage = OUTAGE.read();
    match TOKIO.block_on(client.request(request)) {
        Ok(value) => Ok(Some(value)),
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        Err(error) => Err(format!("{method} {path}: {error}")),
    }
}

#[track_caller]
pub fn get(path: &str) -> Option<Value> {
    // A pooled connection may date from before a restart of the server.
    must(request("GET", path, None).or_else(|_| request("GET", path, None)))
}

#[track_caller]
pub fn create(collection: &str, object: &Value) -> Value {
    must(request("POST", collection, Some(object))).expect("the collection exists")
}

#[track_caller]
pub fn patch(path: &str, change: &Value) {
    must(request("PATCH", path, Some(change))).expect("the object exists");
}

#[track_caller]
pub fn delete(path: &str) {
    must(request("DELETE", path, None));
}

/// The condition of that type in an object's status, or null.
pub fn condition(object: &Value, kind: &str) -> Value {
    let mut conditions = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions
        .find(|condition| condition["type"] == kind)
        .cloned()
        .unwrap_or(json!(null))
}

pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready")["status"] == "True"
}

#[derive(Clone, Debug)]
pub struct Event {
    pub reason: String,
    /// Normal or Warning.
    pub kind: String,
    pub message: String,
    pub object: String,
}

const EVENTS: &str = "/api/v1/events?fieldSelector=source%3Dcri-janitor";

/// By name, while a watch keeps them current.
static WATCHED: Mutex<Option<BTreeMap<String, Event>>> = Mutex::new(None);

fn named_event(event: &Value) -> (String, Event) {
    let text = |pointer| {
        event
            .pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned()
    };
    let [reason, kind, message, object] =
        ["/reason", "/type", "/message", "/involvedObject/name"].map(text);
    (
        text("/metadata/name"),
        Event {
            reason,
            kind,
            message,
            object,
        },
    )
}

fn named_events(list: &Value) -> BTreeMap<String, Event> {
    list["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(named_event)
        .collect()
}

async fn watch_events(client: &kube::Client) -> kube::Result<()> {
    let request = |url: &str| http::Request::get(url).body(Vec::new()).unwrap();
    let list: Value = client.request(request(EVENTS)).await?;
    let url = format!(
        "{EVENTS}&watch=1&resourceVersion={}",
        list["metadata"]["resourceVersion"].as_str().unwrap()
    );
    let mut changes = Box::pin(client.request_events::<Value>(request(&url)).await?);
    *WATCHED.lock().unwrap() = Some(named_events(&list));
    while let Some(Ok(WatchEvent::Added(event))) = changes.next().await {
        WATCHED
            .lock()
            .unwrap()
            .get_or_insert_default()
            .extend([named_event(&event)]);
    }
    Ok(())
}

/// The janitor's events. Dozens of scenarios poll for them, and each list would read all of the kubelet's too.
pub fn janitor_events() -> Vec<Event> {
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        let client = CLIENT.clone();
        TOKIO.spawn(async move {
            loop {
                let _ = watch_events(&client).await;
                WATCHED.lock().unwrap().take();
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        });
    });
    let watched = WATCHED.lock().unwrap().clone();
    watched
        .unwrap_or_else(|| named_events(&get(EVENTS).unwrap()))
        .into_values()
        .collect()
}

/// Waits for a Warning on the node with that reason, and with `text` in it.
#[track_caller]
pub fn await_node_warning(reason: &str, text: &str) {
    let is_it = |event: &Event| {
        event.object == "node"
            && event.kind == "Warning"
            && event.reason == reason
            && event.message.contains(text)
    };
    super::wait::until(&format!("the node has a {reason} warning"), || {
        janitor_events().iter().any(is_it)
    });
}
