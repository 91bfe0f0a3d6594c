//! Finds the runtimes' shims among the node's processes. It only reads `/proc`.

use std::io;
use std::path::PathBuf;

use crate::kernel::process;
use planner::model::Process;

pub struct ShimProcess {
    pub process: Process,
    /// The sandbox that it serves, or under Docker the container.
    pub id: String,
    pub namespace: String,
    /// The socket of its containerd.
    pub address: PathBuf,
}

/// CRI-O's shim, which is the parent of the one container that it serves.
pub fn conmon_of(init: i32) -> io::Result<Option<Process>> {
    let parent = process::stat(init)?.map_or(Ok(None), |init| process::describe(init.parent))?;
    Ok(parent.filter(|parent| parent.command == "conmon"))
}

/// containerd's shims whose IDs are `wanted`.
pub fn find(wanted: impl Fn(&str) -> bool) -> io::Result<Vec<ShimProcess>> {
    let own = process::own_namespace("mnt")?;
    let mut found = Vec::new();
    for pid in process::named("containerd-shim")? {
        // Any pod can take the name, or run a containerd of its own.
        if process::namespace(pid, "mnt")? != Some(own) {
            continue;
        }
        let arguments = process::arguments(pid)?.unwrap_or_default();
        let flag = |name: &str| {
            arguments
                .windows(2)
                .find(|pair| pair[0] == name)
                .map(|pair| pair[1].clone())
        };
        // The same program runs for a moment to start or to clean up after a shim.
        if !arguments
            .iter()
            .any(|word| word == "start" || word == "delete")
            && let (Some(id), Some(namespace), Some(address)) =
                (flag("-id"), flag("-namespace"), flag("-address"))
            && wanted(&id)
        {
            let address = address.into();
            found.extend(process::describe(pid)?.map(|process| ShimProcess {
                process,
                id,
                namespace,
                address,
            }));
        }
    }
    Ok(found)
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
            let mut parent = command
                .args(["-c", &script])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            let init = BufReader::new(parent.stdout.take().unwrap())
                .lines()
                .next()
                .unwrap()
                .unwrap();
            let shim = conmon_of(init.parse().unwrap()).unwrap();
            assert_eq!(
                shim.map(|shim| shim.pid),
                is_shim.then_some(parent.id().cast_signed())
            );
            // This closes the pipe, which ends both.
            parent.wait().unwrap();
        }
    }
}
