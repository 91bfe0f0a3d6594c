//! Finds what a kubeadm node keeps in its usual places.

use std::path::{Path, PathBuf};

use crate::kubelet::Kubelet;

/// Each runtime's socket, with its program. Docker comes first, since it brings a containerd of its own.
const RUNTIMES: [(&str, &str); 4] = [
    ("/run/cri-dockerd.sock", "cri-dockerd"),
    ("/run/dockershim.sock", "dockershim"),
    ("/run/crio/crio.sock", "crio"),
    ("/run/containerd/containerd.sock", "containerd"),
];

/// The files that kubeadm's unit takes the kubelet's flags from; the last one wins.
const FLAG_FILES: [&str; 3] = ["/var/lib/kubelet/kubeadm-flags.env", "/etc/default/kubelet", "/etc/sysconfig/kubelet"];

/// At boot no socket may exist yet, so an installed program counts too.
pub fn runtime_socket() -> PathBuf {
    let installed = |program| ["/usr/local/bin", "/usr/bin"].iter().any(|dir| Path::new(dir).join(program).exists());
    let [.., containerd] = &RUNTIMES;
    let listening = RUNTIMES.iter().find(|(socket, _)| Path::new(socket).exists());
    listening.or_else(|| RUNTIMES.iter().find(|(_, program)| installed(program))).unwrap_or(containerd).0.into()
}

pub fn node_name() -> String {
    let hostname = nix::unistd::gethostname().unwrap_or_default();
    kubelet().flag("--hostname-override").unwrap_or(&hostname.to_string_lossy()).trim().to_lowercase()
}

pub fn kubelet() -> Kubelet {
    with_flags_in(&FLAG_FILES.map(|file| std::fs::read_to_string(file).unwrap_or_default()).join("\n"))
}

fn with_flags_in(environment_file: &str) -> Kubelet {
    let lines = environment_file.lines().filter(|line| !line.trim_start().starts_with('#'));
    Kubelet::with_args(lines.flat_map(|line| line.split([' ', '\t', '=', '"', '\''])).filter(|word| !word.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::with_flags_in;

    #[test]
    fn the_last_flag_outside_a_comment_wins() {
        let file = "ARGS=\"--root-dir=/a --v=2 --root-dir /b\"\n# ARGS=--root-dir=/c\n";
        assert_eq!(with_flags_in(file).flag("--root-dir"), Some("/b"));
        assert_eq!(with_flags_in("ARGS=\"--hostname-override= --v=2\"").flag("--hostname-override"), None);
    }
}
