//! The runtimes' shims, and the kubelet, among the node's processes.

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

/// CRI-O's shim, which is the parent of the one container that it serves.
pub fn conmon_of(init: i32) -> Option<Process> {
    process::describe(process::stat(init)?.parent).filter(|parent| parent.command == "conmon")
}

/// containerd's shims whose IDs are `wanted`.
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

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn only_a_parent_named_conmon_is_a_shim() {
        for (name, is_shim) in [("conmon", true), ("systemd", false)] {
            let script = format!("printf {name} >/proc/$$/comm; sh -c 'echo $$; read line'; true");
            let mut command = Command::new("sh");
            let mut parent =
                command.args(["-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            let init = BufReader::new(parent.stdout.take().unwrap()).lines().next().unwrap().unwrap();
            let shim = conmon_of(init.parse().unwrap());
            assert_eq!(shim.map(|shim| shim.pid), is_shim.then_some(parent.id().cast_signed()));
            // This closes the pipe, which ends both.
            parent.wait().unwrap();
        }
    }
}
