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

/// The conmons that CRI-O has started for containers whose IDs are `wanted`, each with that ID.
pub fn conmons(wanted: impl Fn(&str) -> bool) -> io::Result<Vec<(Process, String)>> {
    let mut found = Vec::new();
    for (pid, arguments) in on_the_host("conmon")? {
        let flag = |name| flag(&arguments, name);
        // Podman runs conmon too, and CRI-O runs one more for each exec.
        let is_crios = flag("-n").is_some_and(|name| name.starts_with("k8s_"))
            && flag("--exit-dir").is_some_and(|folder| folder.contains("crio"));
        if let Some(id) = flag("-c").filter(|id| is_crios && wanted(id)) {
            found.extend(process::describe(pid)?.map(|process| (process, id)));
        }
    }
    Ok(found)
}

/// Each with its arguments. Any pod can take the name, or run a runtime of its own.
fn on_the_host(name: &str) -> io::Result<Vec<(i32, Vec<String>)>> {
    let own = process::own_namespace("mnt")?;
    let mut found = Vec::new();
    for pid in process::named(name)? {
        if process::namespace(pid, "mnt")? == Some(own) {
            found.extend(process::arguments(pid)?.map(|arguments| (pid, arguments)));
        }
    }
    Ok(found)
}

fn flag(arguments: &[String], name: &str) -> Option<String> {
    let pair = arguments.windows(2).find(|pair| pair[0] == name)?;
    Some(pair[1].clone())
}

/// containerd's shims whose IDs are `wanted`.
pub fn find(wanted: impl Fn(&str) -> bool) -> io::Result<Vec<ShimProcess>> {
    let mut found = Vec::new();
    for (pid, arguments) in on_the_host("containerd-shim")? {
        let flag = |name| flag(&arguments, name);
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
    fn only_a_conmon_that_crio_has_started_is_found() {
        let id = format!("{:064x}", fastrand::u128(..));
        for (name, exits, is_found) in [
            ("k8s_c", "/var/run/crio/exits", true),
            ("k8s_c", "/run/libpod/exits", false),
            ("web", "/var/run/crio/exits", false),
        ] {
            let script = "printf conmon >/proc/$$/comm; echo; read line || true";
            let mut command = Command::new("sh");
            command.args([
                "-ec",
                script,
                "conmon",
                "-c",
                &id,
                "-n",
                name,
                "--exit-dir",
                exits,
            ]);
            let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut conmon = piped.spawn().unwrap();
            BufReader::new(conmon.stdout.take().unwrap()).lines().next();
            let found = conmons(|wanted| wanted == id).unwrap();
            conmon.wait().unwrap();
            assert_eq!(found.len(), usize::from(is_found), "{name} {exits}");
        }
    }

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
