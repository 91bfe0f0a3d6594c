//! Tells the API server's pods from static ones, whose UIDs it never lists.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};

use super::shims;
use crate::kernel::process;
use crate::model::layout::HANDED_BACK;
use crate::model::{Origin, PodRef};

const USUAL_FOLDERS: [&str; 4] = [
    "/etc/kubernetes/manifests",
    "/etc/kubelet.d",
    "/var/lib/rancher/k3s/agent/pod-manifests",
    "/var/lib/rancher/rke2/agent/pod-manifests",
];

/// Where a pod is known to have come from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Source {
    #[default]
    Unknown,
    Api,
    File,
    /// Static, from a URL or with only its mirror seen.
    OtherStatic,
}

impl Source {
    /// From the annotation `kubernetes.io/config.source`, which the kubelet sets itself.
    pub fn of(annotation: &str) -> Self {
        match annotation {
            "api" => Self::Api,
            "file" => Self::File,
            _ => Self::OtherStatic,
        }
    }
}

pub struct Manifests<'a> {
    kubelet_root: &'a Path,
    node_name: &'a str,
    /// All their text, and whether it is certain that the kubelet reads no others.
    read: OnceCell<(String, bool)>,
}

impl<'a> Manifests<'a> {
    pub fn new(kubelet_root: &'a Path, node_name: &'a str) -> Self {
        Self { kubelet_root, node_name, read: OnceCell::new() }
    }

    pub fn origin(&self, pod: &PodRef, source: Source) -> Origin {
        let read = || self.read.get_or_init(|| self.read_all());
        match source {
            Source::Api => Origin::Api,
            Source::Unknown if pod.uid.contains(HANDED_BACK) => Origin::Api,
            // A static pod's UID is a hash without dashes, unless its manifest sets one.
            Source::Unknown if is_uuid(&pod.uid) && !read().0.contains(&pod.uid) => Origin::Api,
            Source::File => {
                let name = pod.name.strip_suffix(self.node_name).and_then(|name| name.strip_suffix('-'));
                Origin::Static { manifest_gone: read().1 && name.is_some_and(|name| !read().0.contains(name)) }
            }
            Source::Unknown | Source::OtherStatic => Origin::Static { manifest_gone: false },
        }
    }

    fn read_all(&self) -> (String, bool) {
        #[derive(serde::Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct KubeletConfig {
            static_pod_path: PathBuf,
        }
        let config_file = self.kubelet_root.join("config.yaml");
        let config = fs::read_to_string(&config_file).unwrap_or_default();
        let configured = serde_saphyr::from_str(&config).ok().map(|config: KubeletConfig| config.static_pod_path);
        let mut text = String::new();
        let mut certain = configured.as_ref().is_some_and(|path| path.is_absolute() && path.exists());
        certain = certain && !kubelets().any(|pid| overrides_config(&process::arguments(pid), &config_file));
        for path in configured.into_iter().chain(USUAL_FOLDERS.map(PathBuf::from)) {
            let inside = fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path());
            for file in inside.chain([path]).filter(|file| file.is_file()) {
                match fs::read(file) {
                    Ok(bytes) => text += &String::from_utf8_lossy(&bytes),
                    Err(_) => certain = false,
                }
            }
        }
        (text, certain)
    }
}

/// Any pod can take the name.
fn kubelets() -> impl Iterator<Item = i32> {
    let own = process::namespace("self", "mnt");
    shims::named("kubelet").filter(move |pid| process::namespace(pid, "mnt") == own)
}

/// Whether the kubelet's flags may name another folder of manifests than `config_file` does.
fn overrides_config(arguments: &[String], config_file: &Path) -> bool {
    let words: Vec<_> = arguments.iter().flat_map(|argument| argument.splitn(2, '=')).collect();
    words.windows(2).any(|pair| match pair[0].replace('_', "-").as_str() {
        "--pod-manifest-path" | "--config-dir" => true,
        "--config" => Path::new(pair[1]).canonicalize().ok() != config_file.canonicalize().ok(),
        _ => false,
    })
}

pub fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_can_overrule_the_config_file() {
        let overrides = |flags: &str| {
            overrides_config(&flags.split(' ').map(String::from).collect::<Vec<_>>(), Path::new("/dev/null"))
        };
        assert!(!overrides("kubelet --config=/dev/null --v 2"));
        for flags in ["--config /dev/zero", "--config=/dev/null --config-dir=/d", "--pod-manifest-path /m"] {
            assert!(overrides(flags), "{flags}");
        }
    }

    #[test]
    fn a_folder_that_may_be_static_is_taken_for_static() {
        let root = tempfile::tempdir().unwrap();
        let (by_hand, other) = ("11111111-1111-4111-8111-111111111111", "22222222-2222-4222-8222-222222222222");
        fs::write(root.path().join("config.yaml"), format!("staticPodPath: {}/m", root.path().display())).unwrap();
        fs::write(root.path().join("m"), format!("metadata: {{name: kept, uid: {by_hand}}}")).unwrap();
        let manifests = Manifests::new(root.path(), "n");
        let origin = |uid: &str, name: &str, source| {
            manifests.origin(&PodRef { uid: uid.into(), name: name.into(), ..PodRef::default() }, source)
        };
        let live = Origin::Static { manifest_gone: false };
        assert_eq!(origin(other, "", Source::Unknown), Origin::Api);
        assert_eq!(origin(by_hand, "", Source::Unknown), live);
        assert_eq!(origin(&"a".repeat(32), "", Source::Unknown), live);
        assert_eq!(origin("a", "kept-n", Source::File), live);
        assert_eq!(origin("a", "no-longer-there-n", Source::File), Origin::Static { manifest_gone: true });
    }
}
