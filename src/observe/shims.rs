//! containerd's shims, and the kubelet, among the node's processes.

use std::path::PathBuf;

use crate::kernel::process;
use crate::model::Process;

pub struct ShimProcess {
    pub process: Process,
    /// The sandbox that it serves, or under Docker the container.
    pub id: String,
    pub namespace: String,
    /// The socket of its containerd.
    pub address: PathBuf,
}

pub fn named(command: &str) -> impl Iterator<Item = i32> {
    process::all_pids().into_iter().filter(move |pid| process::is_named(*pid, command))
}

/// The shims whose IDs are `wanted`.
pub fn find(wanted: impl Fn(&str) -> bool) -> Vec<ShimProcess> {
    let own = process::namespace("self", "mnt");
    // Any pod can take the name, or run a containerd of its own.
    let shims = named("containerd-shim").filter(|pid| process::namespace(pid, "mnt") == own);
    shims
        .filter_map(|pid| {
            let arguments = process::arguments(pid);
            let flag = |name: &str| arguments.windows(2).find(|pair| pair[0] == name).map(|pair| pair[1].clone());
            // The same program runs for a moment to start or to clean up after a shim.
            if arguments.iter().any(|word| word == "start" || word == "delete") {
                return None;
            }
            let id = flag("-id").filter(|id| wanted(id))?;
            let (namespace, address) = (flag("-namespace")?, flag("-address")?.into());
            Some(ShimProcess { process: process::describe(pid)?, id, namespace, address })
        })
        .collect()
}
