//! How far a node is, for `rollout status`.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde::Serialize;

use super::order::{Order, Report};
use engine::apiserver::is_ready;

#[derive(Serialize)]
pub struct NodeStatus {
    pub name: String,
    pub ready: bool,
    pub installer: Option<String>,
    pub mode: Option<String>,
    pub trial: bool,
    /// `pending`, `working`, `done`, `failed` or `stranded`, for a node that has an order.
    pub progress: Option<&'static str>,
    pub message: Option<String>,
}

impl NodeStatus {
    pub(super) fn of(node: &Node) -> Self {
        let order = Order::of(node);
        let report = Report::current(node);
        let progress = report
            .as_ref()
            .map_or("pending", |report| report.progress.into());
        Self {
            name: node.name_any(),
            ready: is_ready(node),
            installer: order.as_ref().map(|order| order.installer.clone()),
            mode: order.as_ref().map(|order| order.mode.clone()),
            trial: order.as_ref().is_some_and(|order| order.trial),
            progress: order.map(|_| progress),
            message: report
                .map(|report| report.message)
                .filter(|message| !message.is_empty()),
        }
    }
}
