//! The CRI methods, by their HTTP/2 path.

macro_rules! methods {
    ($($service:literal: [$($method:ident),* $(,)?]),* $(,)?) => {
        /// A method of CRI v1 or v1alpha2. Anything else is `Other`, which keeps metric labels bounded.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Method {
            $($($method,)*)*
            Other,
        }

        impl Method {
            /// Every method, in the order of `method as usize`.
            pub const ALL: &[Self] = &[$($(Self::$method,)*)* Self::Other];

            pub fn name(self) -> &'static str {
                match self {
                    $($(Self::$method => stringify!($method),)*)*
                    Self::Other => "Other",
                }
            }

            pub fn from_path(path: &str) -> Self {
                let rest = path.strip_prefix("/runtime.v1.").or_else(|| path.strip_prefix("/runtime.v1alpha2."));
                match rest.and_then(|rest| rest.split_once('/')) {
                    $($(Some(($service, stringify!($method))) => Self::$method,)*)*
                    _ => Self::Other,
                }
            }
        }
    };
}

methods! {
    "RuntimeService": [
        Version, Status, RuntimeConfig, UpdateRuntimeConfig,
        RunPodSandbox, StopPodSandbox, RemovePodSandbox, PodSandboxStatus, ListPodSandbox, UpdatePodSandboxResources,
        CreateContainer, StartContainer, StopContainer, RemoveContainer, ListContainers, ContainerStatus,
        UpdateContainerResources, ReopenContainerLog, ExecSync, Exec, Attach, PortForward,
        ContainerStats, ListContainerStats, PodSandboxStats, ListPodSandboxStats,
        ListMetricDescriptors, ListPodSandboxMetrics, CheckpointContainer, CheckpointPod, RestorePod,
        GetContainerEvents, StreamPodSandboxes, StreamContainers,
        StreamContainerStats, StreamPodSandboxStats, StreamPodSandboxMetrics,
    ],
    "ImageService": [ListImages, ImageStatus, PullImage, RemoveImage, ImageFsInfo, StreamImages],
}

#[cfg(test)]
mod tests {
    use super::Method;

    #[test]
    fn both_packages_name_the_same_methods() {
        assert_eq!(Method::from_path("/runtime.v1.RuntimeService/StopPodSandbox"), Method::StopPodSandbox);
        assert_eq!(Method::from_path("/runtime.v1alpha2.RuntimeService/StopPodSandbox"), Method::StopPodSandbox);
        assert_eq!(Method::from_path("/runtime.v1.ImageService/PullImage").name(), "PullImage");
    }

    #[test]
    fn anything_else_is_one_value() {
        for path in ["", "/", "/runtime.v1.ImageService/Status", "/runtime.v2.RuntimeService/Status", "/a.B/Version"] {
            assert_eq!(Method::from_path(path), Method::Other, "{path}");
        }
    }
}
