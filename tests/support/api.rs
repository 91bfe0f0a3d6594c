//! The API server, as its administrator.

use std::sync::{LazyLock, Mutex, RwLock};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::TOKIO;
use super::shell::must;

pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const NODE: &str = "/api/v1/nodes/node";

static CLIENT: LazyLock<kube::Client> = LazyLock::new(|| TOKIO.block_on(kube::Client::try_default()).unwrap());

/// Requests wait while this is locked for writing, so that the server can restart under running scenarios.
pub static OUTAGE: RwLock<()> = RwLock::new(());

/// `None` means 404.
fn request(method: &str, path: &str, body: Option<&Value>) -> Result<Option<Value>, String> {
    let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
    let request = http::Request::builder().method(method).uri(path).header("content-type", kind);
    let request = request.body(body.map(Value::to_string).unwrap_or_default().into_bytes()).unwrap();
    let (client, _no_outage) = (&*CLIENT, OUTAGE.read());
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
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).cloned().unwrap_or(json!(null))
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

/// The janitor's events. Dozens of scenarios poll for them, so they share one recent list.
pub fn janitor_events() -> Vec<Event> {
    static RECENT: Mutex<Option<(Instant, Vec<Event>)>> = Mutex::new(None);
    let mut recent = RECENT.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    recent.take_if(|(listed, _)| listed.elapsed() > Duration::from_millis(500) * super::wait::slowness());
    let (_, events) = recent.get_or_insert_with(|| {
        let list = get("/api/v1/events?fieldSelector=source%3Dcri-janitor").unwrap();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let events = list["items"].as_array().unwrap().iter().map(|event| Event {
            reason: text(&event["reason"]),
            kind: text(&event["type"]),
            message: text(&event["message"]),
            object: text(&event["involvedObject"]["name"]),
        });
        (Instant::now(), events.collect())
    });
    events.clone()
}
