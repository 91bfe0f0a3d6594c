//! Finds what a kubeadm node keeps in its usual places.

use std::path::{Path, PathBuf};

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
    let hostname = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    kubelet_flag("--hostname-override").unwrap_or_else(hostname).trim().to_lowercase()
}

pub fn kubelet_root() -> PathBuf {
    kubelet_flag("--root-dir").unwrap_or_else(|| "/var/lib/kubelet".into()).into()
}

fn kubelet_flag(name: &str) -> Option<String> {
    FLAG_FILES.iter().rev().find_map(|file| flag_in(&std::fs::read_to_string(file).ok()?, name))
}

fn flag_in(environment_file: &str, name: &str) -> Option<String> {
    let words: Vec<_> = (environment_file.lines().filter(|line| !line.trim_start().starts_with('#')))
        .flat_map(|line| line.split([' ', '\t', '=', '"', '\'']))
        .filter(|word| !word.is_empty())
        .collect();
    words.windows(2).rfind(|pair| pair[0] == name && !pair[1].starts_with("--")).map(|pair| pair[1].to_owned())
}

#[cfg(test)]
mod tests {
    use super::flag_in;

    #[test]
    fn the_last_flag_outside_a_comment_wins() {
        let file = "ARGS=\"--root-dir=/a --v=2 --root-dir /b\"\n# ARGS=--root-dir=/c\n";
        assert_eq!(flag_in(file, "--root-dir").as_deref(), Some("/b"));
        assert_eq!(flag_in("ARGS=\"--hostname-override= --v=2\"", "--hostname-override"), None);
    }
}
