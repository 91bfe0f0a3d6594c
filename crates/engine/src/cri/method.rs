//! The CRI methods, by their HTTP/2 path.

/// A method of CRI v1 or v1alpha2. Anything else is `Other`, which keeps metric labels bounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString, strum::IntoStaticStr, strum::VariantArray)]
#[rustfmt::skip]
pub enum Method {
    Version, Status, RuntimeConfig, UpdateRuntimeConfig,
    RunPodSandbox, StopPodSandbox, RemovePodSandbox, PodSandboxStatus, ListPodSandbox, UpdatePodSandboxResources,
    CreateContainer, StartContainer, StopContainer, RemoveContainer, ListContainers, ContainerStatus,
    UpdateContainerResources, ReopenContainerLog, ExecSync, Exec, Attach, PortForward,
    ContainerStats, ListContainerStats, PodSandboxStats, ListPodSandboxStats,
    ListMetricDescriptors, ListPodSandboxMetrics, CheckpointContainer, CheckpointPod, RestorePod,
    GetContainerEvents, StreamPodSandboxes, StreamContainers,
    StreamContainerStats, StreamPodSandboxStats, StreamPodSandboxMetrics,
    ListImages, ImageStatus, PullImage, RemoveImage, ImageFsInfo, StreamImages,
    Other,
}

impl Method {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn service(self) -> &'static str {
        if self.name().contains("Image") {
            "ImageService"
        } else {
            "RuntimeService"
        }
    }

    pub fn from_path(path: &str) -> Self {
        let rest = path
            .strip_prefix("/runtime.v1.")
            .or_else(|| path.strip_prefix("/runtime.v1alpha2."));
        let (service, name) = rest
            .and_then(|rest| rest.split_once('/'))
            .unwrap_or_default();
        name.parse()
            .ok()
            .filter(|method: &Self| method.service() == service)
            .unwrap_or(Self::Other)
    }
}

#[cfg(test)]
mod tests {
    use super::Method;

    #[test]
    fn both_packages_name_the_same_methods() {
        assert_eq!(
            Method::from_path("/runtime.v1.RuntimeService/StopPodSandbox"),
            Method::StopPodSandbox
        );
        assert_eq!(
            Method::from_path("/runtime.v1alpha2.RuntimeService/StopPodSandbox"),
            Method::StopPodSandbox
        );
        assert_eq!(
            Method::from_path("/runtime.v1.ImageService/PullImage").name(),
            "PullImage"
        );
    }

    #[test]
    fn anything_else_is_one_value() {
        for path in [
            "",
            "/",
            "/runtime.v1.ImageService/Status",
            "/runtime.v2.RuntimeService/Status",
            "/a.B/Version",
        ] {
            assert_eq!(Method::from_path(path), Method::Other, "{path}");
        }
    }
}
