//! Watches the installer's own Node, and applies the off switch. It has a thread of its own, because an installation
//! can block for minutes on a sick node.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::ObjectMeta;
use kube::runtime::{WatchStreamExt, watcher};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::host::install::{self, off_switch};
use crate::rollout::marks::Marks;
use engine::apiserver;
use engine::config::{Config, Settings};

/// An installation that was planned before the off switch may write the higher mode after it.
const ENFORCE_EVERY: Duration = Duration::from_secs(1);
/// A connection that died silently delays the off switch by this much, and the watcher's margin.
const WATCH_SECONDS: u32 = 45;

/// With the kubelet's credentials. Its certificate rotates, so the client is not kept for long.
pub async fn nodes() -> Result<Api<Node>> {
    let guess = Config::default();
    let settings = Settings::despite_errors(&install::complete_args(&guess).unwrap_or(guess));
    Ok(Api::all(
        apiserver::kube_client(&settings.kubeconfig).await?,
    ))
}

pub fn spawn(node: String, installer: String) -> Result<watch::Receiver<ObjectMeta>> {
    let (sender, receiver) = watch::channel(ObjectMeta::default());
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let own = receiver.clone();
    let follow = async move {
        loop {
            if let Err(error) = follow(&node, &sender).await {
                eprintln!("Trying again soon: {error:#}");
            }
            sleep(Duration::from_millis(fastrand::u64(2_000..6_000))).await;
        }
    };
    std::thread::spawn(move || {
        runtime.block_on(async { tokio::join!(follow, enforce(&installer, own)) })
    });
    Ok(receiver)
}

async fn follow(node: &str, sender: &watch::Sender<ObjectMeta>) -> Result<()> {
    let own = watcher::Config::default()
        .fields(&format!("metadata.name={node}"))
        .timeout(WATCH_SECONDS);
    let mut versions = pin!(watcher(nodes().await?, own).applied_objects());
    while let Some(node) = versions.try_next().await? {
        sender.send_replace(node.metadata);
    }
    bail!("the watch of the node has ended")
}

async fn enforce(installer: &str, mut node: watch::Receiver<ObjectMeta>) {
    loop {
        let marks = Marks::of(&node.borrow_and_update());
        let is_in_charge = marks
            .desired
            .as_ref()
            .is_some_and(|it| it.installer == installer);
        let Some(max) = marks.max_mode().filter(|_| is_in_charge) else {
            let _ = node.changed().await;
            continue;
        };
        // The installer's report tells of a failure.
        if off_switch::lower_to(max).is_ok_and(|was_higher| was_higher) {
            println!("Lowered the mode to {max}");
        }
        let _ = timeout(ENFORCE_EVERY, node.changed()).await;
    }
}
