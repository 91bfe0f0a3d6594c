//! Reads the manifests of static pods, from wherever the kubelet's flags and config files say that they are.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Deserialize;

use super::Kubelet;
use crate::kernel::{if_present, list_folder, read_file};

/// Read as well, in case the kubelet is about to start with other settings.
const USUAL_FOLDERS: [&str; 3] = [
    "/etc/kubernetes/manifests",
    "/etc/kubelet.d",
    "/var/lib/rancher/rke2/agent/pod-manifests",
];
/// The kubelet of k3s is no process of its own, and reads this.
const K3S_FOLDER: &str = "/var/lib/rancher/k3s/agent/pod-manifests";

#[derive(Default, Deserialize)]
#[serde(default)]
struct KubeletConfig {
    #[serde(rename = "staticPodPath")]
    path: Option<PathBuf>,
    #[serde(rename = "staticPodURL")]
    url: Option<String>,
}

#[derive(Default)]
pub struct Manifests {
    /// Each file's text, and when it was last written or moved.
    files: Vec<(String, SystemTime)>,
    /// When a file was last added or removed.
    folders_changed: Option<SystemTime>,
}

impl Manifests {
    pub fn mention(&self, word: &str) -> bool {
        self.files.iter().any(|(text, _)| text.contains(word))
    }

    /// When the manifest of the pod of this name was written or removed, if that was after `since`.
    pub fn changed(&self, name: &str, since: SystemTime) -> Option<SystemTime> {
        let is_its = |text: &str| {
            let manifest = text
                .contains(name)
                .then(|| serde_saphyr::from_str::<serde_json::Value>(text).ok());
            manifest
                .flatten()
                .is_some_and(|manifest| manifest["metadata"]["name"] == name)
        };
        // Most of the time nothing has changed, and nothing need be parsed.
        let latest = self
            .files
            .iter()
            .map(|(_, changed)| *changed)
            .chain(self.folders_changed)
            .max();
        latest.filter(|latest| *latest > since)?;
        let own = self
            .files
            .iter()
            .filter(|(text, _)| is_its(text))
            .map(|(_, changed)| *changed)
            .max();
        own.or(latest).filter(|changed| *changed > since)
    }
}

/// None if the kubelet may have others.
pub fn read(kubelet_root: &Path) -> io::Result<Option<Manifests>> {
    let identity =
        |path: &Path| if_present(path.metadata().map(|folder| (folder.dev(), folder.ino())));
    let mut kubelets = Vec::new();
    for kubelet in Kubelet::all()? {
        // A machine can hold several nodes.
        if identity(&kubelet.own_view(kubelet.root_dir()))? == identity(kubelet_root)? {
            kubelets.push(kubelet);
        }
    }
    let config = kubelet_root.join("config.yaml");
    if kubelets.is_empty() && config.try_exists()? {
        kubelets.push(Kubelet::with_args([format!(
            "--config={}",
            config.display()
        )]));
    }
    if kubelets.is_empty() && !Path::new(K3S_FOLDER).try_exists()? {
        return Ok(None);
    }
    let mut places: Vec<_> = USUAL_FOLDERS
        .into_iter()
        .chain([K3S_FOLDER])
        .map(PathBuf::from)
        .collect();
    for kubelet in kubelets {
        let Some(named) = places_of(&kubelet)? else {
            return Ok(None);
        };
        places.extend(named);
    }
    // Unlike the time of the last write, this moves with a rename too.
    let changed = |file: &Metadata| {
        UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32)
    };
    let mut manifests = Manifests::default();
    for place in places {
        let folder = if_present(place.metadata())?.filter(Metadata::is_dir);
        manifests.folders_changed = manifests.folders_changed.max(folder.as_ref().map(changed));
        for file in if folder.is_some() {
            list_folder(place)?
        } else {
            vec![place]
        } {
            if let Some(found) = if_present(file.metadata())?.filter(Metadata::is_file) {
                let text =
                    String::from_utf8_lossy(&read_file(file)?.unwrap_or_default()).into_owned();
                manifests.files.push((text, changed(&found)));
            }
        }
    }
    Ok(Some(manifests))
}

/// Every file or folder of manifests that a kubelet's flags and config files name. None if one is out of reach.
fn places_of(kubelet: &Kubelet) -> io::Result<Option<Vec<PathBuf>>> {
    if kubelet.flag("--manifest-url").is_some() {
        return Ok(None);
    }
    let mut places = Vec::from_iter(kubelet.flag("--pod-manifest-path").map(PathBuf::from));
    for file in kubelet.config_files()? {
        let text = read_file(kubelet.own_view(&file))?;
        let config = text.and_then(|text| serde_saphyr::from_slice::<KubeletConfig>(&text).ok());
        let Some(config) = config.filter(|config| config.url.as_ref().is_none_or(String::is_empty))
        else {
            return Ok(None);
        };
        // A relative one starts from the config file's folder.
        places.extend(
            config
                .path
                .filter(|path| *path != Path::new(""))
                .map(|path| file.with_file_name(path)),
        );
    }
    Ok(Some(
        places.iter().map(|place| kubelet.own_view(place)).collect(),
    ))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_pods_own_manifest_counts_as_its_change() {
        let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let files = [
            ("metadata: {name: etcd}", 1),
            ("metadata: {name: api}\nspec: [etcd]", 7),
        ];
        let files = files
            .map(|(text, changed)| (text.into(), at(changed)))
            .into();
        let manifests = Manifests {
            files,
            folders_changed: Some(at(9)),
        };
        assert_eq!(
            ["etcd", "api", "removed"].map(|name| manifests.changed(name, at(5))),
            [None, Some(at(7)), Some(at(9))]
        );
    }

    #[test]
    fn every_place_that_a_kubelet_may_read_is_found_or_the_answer_is_unknown() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("root/d/deeper")).unwrap();
        let files = [
            ("c", "staticPodPath: /of-config"),
            ("d/deeper/1.conf", r#"{"staticPodPath": "beside"}"#),
            ("none", "maxPods: 10"),
            ("url", "staticPodURL: http://pods"),
        ];
        files
            .iter()
            .for_each(|(name, text)| fs::write(root.path().join("root").join(name), text).unwrap());
        let places = |flags: &str| {
            let found = places_of(&Kubelet {
                view: root.path().into(),
                ..Kubelet::with_args(flags.split(' '))
            })
            .unwrap()?;
            let below = |place: &PathBuf| {
                place
                    .strip_prefix(root.path())
                    .unwrap()
                    .display()
                    .to_string()
            };
            Some(Vec::from_iter(found.iter().map(below)))
        };
        let all = places("kubelet --config=/c --v 2 --config-dir /d --pod_manifest_path /of-flag");
        assert_eq!(
            all.unwrap(),
            ["root/of-flag", "root/of-config", "root/d/deeper/beside"]
        );
        assert_eq!(
            places("--pod-manifest-path=relative").unwrap(),
            ["cwd/relative"]
        );
        assert_eq!(
            places("kubelet --config /none --manifest-url="),
            Some(Vec::new())
        );
        for flags in [
            "--config=/missing",
            "--config=/url",
            "--manifest-url=http://pods",
        ] {
            assert_eq!(places(flags), None, "{flags}");
        }
    }
}
