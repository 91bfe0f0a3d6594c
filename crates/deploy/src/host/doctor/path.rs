//! Checks of the call path: the kubelet, the proxy and the runtime.

use std::path::Path;
use std::time::Duration;

use super::{Outcome, fail, ok, skip, warn};
use crate::host::health;
use engine::config::Settings;
use engine::kubelet::{Kubelet, endpoint_of, same_socket};
use engine::service::Record;
use engine::store::ProxyStatus;

const OLDEST_MINOR: u32 = 18;
const NO_KUBELET: &str = "needs a running kubelet";

pub async fn runtime(settings: &Settings) -> Outcome {
    let running = ProxyStatus::last(&settings.run_dir()).map(|proxy| proxy.listen);
    if running
        .iter()
        .chain([&settings.listen])
        .any(|proxy| same_socket(proxy, &settings.runtime_socket))
    {
        return fail(
            format!(
                "{} is the proxy's own socket, so the proxy would call itself",
                settings.runtime_socket.display()
            ),
            "set runtime-endpoint to the runtime's socket, such as unix:///run/containerd/containerd.sock",
        );
    }
    match health::probe(&settings.runtime_socket).await {
        Ok(runtime) => ok(format!(
            "{runtime} at {}",
            settings.runtime_socket.display()
        )),
        Err(error) => fail(
            format!("{error:#}"),
            "start the runtime with its CRI plugin on, or name its socket with --runtime-endpoint",
        ),
    }
}

pub async fn proxy(
    settings: &Settings,
    kubelet: Option<&Kubelet>,
    service: Option<&Record>,
) -> Outcome {
    let in_use = kubelet.and_then(|kubelet| kubelet.endpoint().ok());
    let in_use = in_use.is_some_and(|(socket, _)| same_socket(&socket, &settings.listen));
    match (health::probe(&settings.listen).await, service) {
        (
            Ok(_),
            Some(Record {
                relay_only: Some(reason),
                ..
            }),
        ) => fail(
            format!("it relays only and repairs nothing, because {reason}"),
            "see `journalctl -u cri-janitor`, remove the cause, then run `systemctl reload cri-janitor`",
        ),
        (Ok(_), Some(service)) => ok(format!(
            "version {} relays at {}",
            service.version,
            settings.listen.display()
        )),
        (Ok(_), None) => ok(format!("it relays at {}", settings.listen.display())),
        (Err(_), None) if !in_use => warn("it is not running", "run `cri-janitor install`"),
        (Err(error), _) => fail(
            format!("{error:#}"),
            "run `systemctl restart cri-janitor`, or take it out of the path with `cri-janitor uninstall`",
        ),
    }
}

pub fn kubelet_endpoint(settings: &Settings, kubelet: Option<&Kubelet>) -> Outcome {
    let Some(kubelet) = kubelet else {
        return fail(
            "no kubelet process is running",
            "see `journalctl -u kubelet`",
        );
    };
    match kubelet.endpoint() {
        Ok((socket, _)) => judge_endpoint(&socket, &settings.listen, &settings.runtime_socket),
        Err(error) => fail(
            format!("{error:#}"),
            "correct the kubelet's config file, or run this as root",
        ),
    }
}

fn judge_endpoint(socket: &Path, listen: &Path, runtime_socket: &Path) -> Outcome {
    let endpoint = endpoint_of(socket);
    if same_socket(socket, runtime_socket) {
        warn(
            format!("the kubelet talks straight to the runtime, at {endpoint}"),
            "run `cri-janitor install`",
        )
    } else if !same_socket(socket, listen) {
        fail(
            format!(
                "the kubelet uses {endpoint}, which is neither the proxy nor the runtime checked here"
            ),
            format!(
                "pass --runtime-endpoint {endpoint} if that is the runtime, or --listen {endpoint} if the proxy"
            ),
        )
    } else if runtime_socket.ends_with("crio.sock") && !endpoint.ends_with("run/crio/crio.sock") {
        fail(
            format!(
                "with {endpoint} the kubelet does not recognise CRI-O, and changes its source of statistics"
            ),
            "listen on unix:///run/cri-janitor/run/crio/crio.sock",
        )
    } else {
        ok(format!("the kubelet uses the proxy, at {endpoint}"))
    }
}

pub async fn kubelet_version(kubelet: Option<&Kubelet>) -> Outcome {
    let Some(kubelet) = kubelet else {
        return skip(NO_KUBELET);
    };
    let mut program = tokio::process::Command::new(format!("/proc/{}/exe", kubelet.pid));
    match tokio::time::timeout(
        Duration::from_secs(10),
        program.arg("--version").kill_on_drop(true).output(),
    )
    .await
    {
        Ok(Ok(output)) => judge_version(String::from_utf8_lossy(&output.stdout).trim()),
        _ => judge_version(""),
    }
}

fn judge_version(text: &str) -> Outcome {
    match text
        .split_once(" v1.")
        .and_then(|(_, rest)| rest.split('.').next()?.parse::<u32>().ok())
    {
        Some(OLDEST_MINOR..) => ok(text),
        Some(_) => fail(
            format!("{text} is too old"),
            format!("upgrade the kubelet to 1.{OLDEST_MINOR} or later"),
        ),
        None => warn(
            "the kubelet's version is unknown",
            format!("make sure that it is 1.{OLDEST_MINOR} or later"),
        ),
    }
}

pub fn kubelet_root(settings: &Settings, kubelet: Option<&Kubelet>) -> Outcome {
    let Some(kubelet) = kubelet else {
        return skip(NO_KUBELET);
    };
    let theirs = kubelet.root_dir();
    let ours = &settings.kubelet_root;
    if theirs.canonicalize().ok() == ours.canonicalize().ok() {
        ok(ours.display().to_string())
    } else {
        let detail = format!(
            "the kubelet keeps its pods in {}, not in {}",
            theirs.display(),
            ours.display()
        );
        fail(detail, format!("pass --kubelet-root {}", theirs.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::super::Verdict;
    use super::*;

    #[test]
    fn versions_before_1_18_fail() {
        assert_eq!(judge_version("Kubernetes v1.17.9").status, Verdict::Fail);
        assert_eq!(
            judge_version("Kubernetes v1.18.0-eks-1").status,
            Verdict::Ok
        );
        assert_eq!(judge_version("").status, Verdict::Warn);
    }

    #[test]
    fn in_front_of_crio_the_socket_must_keep_its_name() {
        let judge = |listen| {
            judge_endpoint(
                Path::new(listen),
                Path::new(listen),
                Path::new("/run/crio/crio.sock"),
            )
        };
        assert_eq!(judge("/run/cri-janitor/cri.sock").status, Verdict::Fail);
        assert_eq!(
            judge("/run/cri-janitor/run/crio/crio.sock").status,
            Verdict::Ok
        );
    }
}
