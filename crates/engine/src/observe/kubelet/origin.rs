//! Tells the API server's pods from static ones, whose UIDs it never lists.

use std::cell::OnceCell;
use std::path::Path;
use std::time::SystemTime;

use crate::kubelet::manifests;
use planner::model::{HANDED_BACK, Origin, PodRef};

/// Where a pod is known to have come from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ConfigSource {
    #[default]
    Unknown,
    Api,
    File,
    /// Static, from a URL or with only its mirror seen.
    OtherStatic,
}

impl ConfigSource {
    /// From the annotation `kubernetes.io/config.source`, which the kubelet sets itself.
    pub fn of(annotation: &str) -> Self {
        match annotation {
            "api" => Self::Api,
            "file" => Self::File,
            _ => Self::OtherStatic,
        }
    }
}

#[derive(derive_new::new)]
pub struct Manifests<'a> {
    kubelet_root: &'a Path,
    node_name: &'a str,
    /// None unless it is certain that the kubelet reads no others.
    #[new(default)]
    read: OnceCell<Option<manifests::Manifests>>,
}

impl<'a> Manifests<'a> {
    /// When a static pod's manifest was written or removed, if that was after the kubelet had `seen` this version.
    pub fn changed(&self, pod: &PodRef, seen: Option<SystemTime>) -> Option<SystemTime> {
        let (name, seen) = self.name_of(pod).zip(seen)?;
        self.read()?.changed(name, seen)
    }

    fn read(&self) -> Option<&manifests::Manifests> {
        self.read
            .get_or_init(|| manifests::read(self.kubelet_root).ok().flatten())
            .as_ref()
    }

    fn name_of<'p>(&self, pod: &'p PodRef) -> Option<&'p str> {
        pod.name.strip_suffix(self.node_name)?.strip_suffix('-')
    }

    pub fn origin(&self, pod: &PodRef, source: ConfigSource) -> Origin {
        let lack = |word: &str| {
            self.read()
                .is_some_and(|manifests| !manifests.mention(word))
        };
        match source {
            ConfigSource::Api => Origin::Api,
            ConfigSource::Unknown if pod.uid.contains(HANDED_BACK) => Origin::Api,
            // A static pod's UID is a hash without dashes, unless its manifest sets one.
            ConfigSource::Unknown if is_uuid(&pod.uid) && lack(&pod.uid) => Origin::Api,
            ConfigSource::File => Origin::Static {
                manifest_gone: self.name_of(pod).is_some_and(lack),
            },
            ConfigSource::Unknown | ConfigSource::OtherStatic => Origin::Static {
                manifest_gone: false,
            },
        }
    }
}

pub fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text
            .bytes()
            .all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_folder_that_may_be_static_is_taken_for_static() {
        let root = tempfile::tempdir().unwrap();
        let by_hand = "11111111-1111-4111-8111-111111111111";
        let other = "22222222-2222-4222-8222-222222222222";
        fs::write(
            root.path().join("config.yaml"),
            format!("staticPodPath: {}/m", root.path().display()),
        )
        .unwrap();
        fs::write(
            root.path().join("m"),
            format!("metadata: {{name: kept, uid: {by_hand}}}"),
        )
        .unwrap();
        let manifests = Manifests::new(root.path(), "n");
        let origin = |uid: &str, name: &str, source| {
            manifests.origin(
                &PodRef {
                    uid: uid.into(),
                    name: name.into(),
                    ..PodRef::default()
                },
                source,
            )
        };
        let live = Origin::Static {
            manifest_gone: false,
        };
        assert_eq!(origin(other, "", ConfigSource::Unknown), Origin::Api);
        assert_eq!(origin(by_hand, "", ConfigSource::Unknown), live);
        assert_eq!(origin(&"a".repeat(32), "", ConfigSource::Unknown), live);
        assert_eq!(origin("a", "kept-n", ConfigSource::File), live);
        assert_eq!(
            origin("a", "no-longer-there-n", ConfigSource::File),
            Origin::Static {
                manifest_gone: true
            }
        );
    }
}
