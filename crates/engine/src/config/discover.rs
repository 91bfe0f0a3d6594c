//! Finds the runtime's socket, the kubeconfig, the kubelet's root and the node's name. The running kubelet knows them
//! best. Without one, as at boot, they come from where kubeadm, EKS, AKS, GKE, k3s and RKE2 keep them.

use std::path::{Path, PathBuf};

use super::{Settings, installed};
use crate::kubelet::{EndpointSource, Kubelet, host_name, k3s, same_socket};

/// Each runtime's socket, with its program. Docker comes first, since it brings a containerd of its own.
const RUNTIMES: [(&str, &str); 6] = [
    ("/run/cri-dockerd.sock", "cri-dockerd"),
    ("/run/dockershim.sock", "dockershim"),
    ("/run/crio/crio.sock", "crio"),
    (k3s::CONTAINERD, "k3s"),
    (k3s::CONTAINERD, "rke2"),
    ("/run/containerd/containerd.sock", "containerd"),
];

/// The files that units take the kubelet's flags from; the last one wins.
const FLAG_FILES: [&str; 4] = [
    "/var/lib/kubelet/kubeadm-flags.env",
    "/etc/eks/kubelet/environment",
    "/etc/default/kubelet",
    "/etc/sysconfig/kubelet",
];

const KUBECONFIGS: [&str; 3] = [
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
];

pub struct Discovery(Kubelet);

impl Discovery {
    /// A kubelet that cannot be read counts as none. That is safe, since the node's name is proven before it is used.
    pub fn now() -> Self {
        Kubelet::find()
            .ok()
            .flatten()
            .map_or_else(Self::at_boot, Self)
    }

    pub fn at_boot() -> Self {
        let k3s = Path::new(k3s::DATA_DIR)
            .join("agent")
            .exists()
            .then(|| k3s::kubelet("/".as_ref()).ok())
            .flatten();
        let flags = || {
            FLAG_FILES
                .map(|file| std::fs::read_to_string(file).unwrap_or_default())
                .join("\n")
        };
        Self(k3s.unwrap_or_else(|| Kubelet::with_flags_in(&flags())))
    }

    /// `listen` is the proxy's socket, if the operator has named one.
    pub fn runtime_socket(&self, listen: Option<&Path>) -> PathBuf {
        let recorded = installed::recorded().unwrap_or_default();
        let is_proxy = |socket: &Path| {
            let own = listen.into_iter().chain(recorded.listen.as_deref());
            socket.iter().any(|part| part == "cri-janitor") || { own }
                .any(|own| same_socket(own, socket))
        };
        // A kubelet that names none may use its built-in dockershim.
        let named = self
            .0
            .endpoint()
            .ok()
            .filter(|(socket, source)| *source != EndpointSource::Default && !is_proxy(socket));
        named
            .map(|(socket, _)| socket)
            .or(recorded.runtime_endpoint)
            .unwrap_or_else(usual_runtime_socket)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        let usual = || {
            KUBECONFIGS
                .into_iter()
                .find(|file| Path::new(file).exists())
                .unwrap_or(KUBECONFIGS[0])
        };
        self.0
            .flag("--kubeconfig")
            .filter(|file| file.starts_with('/'))
            .unwrap_or_else(usual)
            .into()
    }

    pub fn node_name(&self) -> String {
        self.0
            .flag("--hostname-override")
            .map_or_else(host_name, Into::into)
            .trim()
            .to_lowercase()
    }

    pub fn kubelet_root(&self) -> PathBuf {
        self.0.root_dir().into()
    }
}

impl Settings {
    /// The settings for a kubelet that has started since these were made, if they differ. It calls `endpoint`.
    pub fn after_kubelet_start(&self, endpoint: Option<&Path>) -> Option<Self> {
        // As at a restart, so that a mode that was lowered meanwhile does not come back.
        let found = Self::despite_errors(&self.source.args);
        // A kubelet that calls the proxy does not tell which runtime is behind it.
        let names_the_runtime =
            endpoint.is_some_and(|endpoint| same_socket(endpoint, &found.runtime_socket));
        let next = Self {
            runtime_socket: if names_the_runtime {
                found.runtime_socket
            } else {
                self.runtime_socket.clone()
            },
            listen: self.listen.clone(),
            state_dir: self.state_dir.clone(),
            metrics_address: self.metrics_address,
            ..found
        };
        let is_the_same = next.node_name == self.node_name
            && next.kubeconfig == self.kubeconfig
            && next.kubelet_root == self.kubelet_root
            && same_socket(&next.runtime_socket, &self.runtime_socket);
        (!is_the_same).then_some(next)
    }
}

/// At boot no socket may exist yet, so an installed program counts too.
fn usual_runtime_socket() -> PathBuf {
    let installed = |program| {
        ["/usr/local/bin", "/usr/bin"]
            .iter()
            .any(|dir| Path::new(dir).join(program).exists())
    };
    let [.., containerd] = &RUNTIMES;
    let listening = RUNTIMES
        .iter()
        .find(|(socket, _)| Path::new(socket).exists());
    listening
        .or_else(|| RUNTIMES.iter().find(|(_, program)| installed(program)))
        .unwrap_or(containerd)
        .0
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_flags(text: &str) -> Discovery {
        Discovery(Kubelet::with_flags_in(text))
    }

    #[test]
    fn the_last_flag_outside_a_comment_wins() {
        let file = "ARGS=\"--root-dir=/a --v=2 --root-dir /b --hostname-override=Worker\"\n# ARGS=--root-dir=/c\n";
        assert_eq!(
            (
                with_flags(file).kubelet_root(),
                with_flags(file).node_name()
            ),
            ("/b".into(), "worker".into())
        );
        assert_eq!(
            with_flags("ARGS=\"--hostname-override= --v=2\"").node_name(),
            with_flags("").node_name()
        );
    }

    #[test]
    fn the_proxy_is_never_taken_for_the_runtime() {
        let runtime = |socket: &str, listen: &str| {
            with_flags(&format!("--container-runtime-endpoint=unix://{socket}"))
                .runtime_socket(Some(listen.as_ref()))
        };
        assert_eq!(
            runtime("/run/own.sock", "/run/proxy.sock"),
            Path::new("/run/own.sock")
        );
        for proxy in ["/var/run/proxy.sock", "/run/cri-janitor/cri.sock"] {
            assert_ne!(runtime(proxy, "/run/proxy.sock"), Path::new(proxy));
        }
    }
}
