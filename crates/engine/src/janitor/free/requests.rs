//! Watches the ConfigMaps in which `kubectl janitor free` puts its requests.

use std::collections::BTreeMap;
use std::time::Duration;

use cluster::api::{Api, Change, Failure, Query, REQUEST_TIMEOUT};
use cluster::free::{self, Request};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::sleep;

use crate::observe::Cluster;
use planner::model::Mode;

/// Without the chart's role the API server refuses, each time.
const RETRY_AFTER: Duration = Duration::from_secs(30);
const LONGEST_ID: usize = 64;

/// Those for this node, by their mode and ID.
#[derive(Default)]
pub struct Requests(Mutex<BTreeMap<(Mode, String), Request>>);

impl Requests {
    pub fn current(&self) -> BTreeMap<(Mode, String), Request> {
        self.0.lock().clone()
    }

    /// It never returns.
    pub async fn follow(&self, cluster: &Cluster, node_name: &str) {
        let follow = async |mode| loop {
            let client = cluster.link().borrow().clone();
            if let Ok(client) = client {
                let failure = self
                    .watch(&Api::new(client, REQUEST_TIMEOUT), mode, node_name)
                    .await;
                if !failure.is_forbidden() {
                    tracing::info!(%failure, "requests to free a pod are not heard");
                }
            }
            // One of them may be withdrawn meanwhile.
            self.replace(mode, &Value::Null, node_name);
            sleep(RETRY_AFTER.mul_f32(0.5 + fastrand::f32())).await;
        };
        tokio::join!(follow(Mode::Repair), follow(Mode::Force));
    }

    async fn watch(&self, api: &Api, mode: Mode, node_name: &str) -> Failure {
        let name = format!("metadata.name={}", free::config_map(mode));
        let query = Query::core("configmaps")
            .within(free::NAMESPACE)
            .fields(name);
        let list = match api.list_where(&query, |_| true).await {
            Ok(list) => list,
            Err(failure) => return failure,
        };
        self.replace(mode, list.items.first().unwrap_or(&Value::Null), node_name);
        let on_change = |Change { object, exists }| {
            self.replace(mode, if exists { &object } else { &Value::Null }, node_name)
        };
        api.watch(&query, list.version, on_change).await
    }

    fn replace(&self, mode: Mode, config_map: &Value, node_name: &str) {
        let mut requests = self.0.lock();
        requests.retain(|(of, _), _| *of != mode);
        for (id, text) in config_map["data"].as_object().into_iter().flatten() {
            let request = serde_json::from_str::<Request>(text.as_str().unwrap_or_default());
            if let Some(request) = request
                .ok()
                .filter(|it| it.node == node_name && id.len() <= LONGEST_ID)
            {
                requests.insert((mode, id.clone()), request);
            }
        }
    }
}
