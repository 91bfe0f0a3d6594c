//! Proves that the node's name is this machine's. Under a wrong name every pod here would look deleted.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;

use super::pods::PodList;
use planner::model::is_plain_name;

pub async fn check(
    client: &kube::Client,
    name: &str,
    pod_folders: &Path,
    list: &PodList,
) -> Result<()> {
    if list
        .items
        .iter()
        .any(|pod| is_plain_name(pod.local_uid()) && pod_folders.join(pod.local_uid()).exists())
    {
        return Ok(());
    }
    let node = kube::Api::<Node>::all(client.clone()).get(name).await;
    let status = node
        .with_context(|| format!("get node {name:?} (is --node-name right?)"))?
        .status
        .unwrap_or_default();
    let boot =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").context("read the boot ID")?;
    // Nodes that are containers share one kernel, and so one boot ID.
    let has_address = status
        .addresses
        .into_iter()
        .flatten()
        .any(|entry| is_local(&entry.address));
    let same_boot = status
        .node_info
        .is_some_and(|info| info.boot_id == boot.trim());
    ensure!(
        same_boot && has_address,
        "node {name:?} does not show this machine's boot ID and address: is --node-name right, and the kubelet up?"
    );
    Ok(())
}

fn is_local(address: &str) -> bool {
    let Ok(ip) = address.parse::<IpAddr>() else {
        return nix::unistd::gethostname().is_ok_and(|name| name.eq_ignore_ascii_case(address));
    };
    crate::kernel::network::own_addresses().contains(&ip)
}
