//! Reads API objects field by field, so that one odd field cannot hide an object.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

/// A missing field reads as empty. Each `pointer` is a JSON pointer.
pub trait Object {
    fn text(&self, pointer: &str) -> &str;
    fn items(&self, pointer: &str) -> &[Value];
    fn labels(&self) -> BTreeMap<String, String>;
    fn is_deleted(&self) -> bool;

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }

    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    /// Of a pod or a VolumeAttachment.
    fn node_name(&self) -> &str {
        self.text("/spec/nodeName")
    }

    fn texts(&self, pointer: &str) -> Vec<&str> {
        let items = self.items(pointer).iter();
        items.filter_map(Value::as_str).collect()
    }

    fn finalizers(&self) -> Vec<&str> {
        self.texts("/metadata/finalizers")
    }

    fn time(&self, pointer: &str) -> Option<Timestamp> {
        self.text(pointer).parse().ok()
    }

    fn condition(&self, kind: &str) -> Option<&Value> {
        let mut conditions = self.items("/status/conditions").iter();
        conditions.find(|condition| condition["type"] == kind)
    }

    fn true_condition(&self, kind: &str) -> Option<&Value> {
        self.condition(kind)
            .filter(|condition| condition["status"] == "True")
    }
}

impl Object for Value {
    fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer)
            .and_then(Value::as_array)
            .map_or(&[], Vec::as_slice)
    }

    fn labels(&self) -> BTreeMap<String, String> {
        serde_json::from_value(self["metadata"]["labels"].clone()).unwrap_or_default()
    }

    fn is_deleted(&self) -> bool {
        self["metadata"]["deletionTimestamp"].is_string()
    }
}

/// None if `time` is still to come.
pub fn elapsed(time: Timestamp, now: Timestamp) -> Option<Duration> {
    now.duration_since(time).try_into().ok()
}
