//! Reads the manifests of static pods, from wherever the kubelet's flags and config files say that they are.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Kubelet;
use crate::kernel::{if_present, list_folder, read_file};

/// Read as well, in case the kubelet is about to start with other settings.
const USUAL_FOLDERS: [&str; 3] =
    ["/etc/kubernetes/manifests", "/etc/kubelet.d", "/var/lib/rancher/rke2/agent/pod-manifests"];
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

/// All their text. None if the kubelet may have others.
pub fn read(kubelet_root: &Path) -> io::Result<Option<String>> {
    let identity = |path: &Path| if_present(path.metadata().map(|folder| (folder.dev(), folder.ino())));
    let mut kubelets = Vec::new();
    for kubelet in Kubelet::all()? {
        // A machine can hold several nodes.
        if identity(&kubelet.own_view(kubelet.root_dir()))? == identity(kubelet_root)? {
            kubelets.push(kubelet);
        }
    }
    let config = kubelet_root.join("config.yaml");
    if kubelets.is_empty() && config.try_exists()? {
        kubelets.push(Kubelet::with_args([format!("--config={}", config.display())]));
    }
    if kubelets.is_empty() && !Path::new(K3S_FOLDER).try_exists()? {
        return Ok(None);
    }
    let mut places: Vec<_> = USUAL_FOLDERS.into_iter().chain([K3S_FOLDER]).map(PathBuf::from).collect();
    for kubelet in kubelets {
        let Some(named) = places_of(&kubelet)? else { return Ok(None) };
        places.extend(named);
    }
    let mut text = String::new();
    for place in places {
        let is_folder = if_present(place.metadata())?.is_some_and(|place| place.is_dir());
        for file in if is_folder { list_folder(place)? } else { vec![place] } {
            if if_present(file.metadata())?.is_some_and(|file| file.is_file()) {
                text += &String::from_utf8_lossy(&read_file(file)?.unwrap_or_default());
            }
        }
    }
    Ok(Some(text))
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
        let Some(config) = config.filter(|config| config.url.as_ref().is_none_or(String::is_empty)) else {
            return Ok(None);
        };
        // A relative one starts from the config file's folder.
        places.extend(config.path.filter(|path| *path != Path::new("")).map(|path| file.with_file_name(path)));
    }
    Ok(Some(places.iter().map(|place| kubelet.own_view(place)).collect()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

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
        files.iter().for_each(|(name, text)| fs::write(root.path().join("root").join(name), text).unwrap());
        let places = |flags: &str| {
            let found =
                places_of(&Kubelet { view: root.path().into(), ..Kubelet::with_args(flags.split(' ')) }).unwrap()?;
            let below = |place: &PathBuf| place.strip_prefix(root.path()).unwrap().display().to_string();
            Some(Vec::from_iter(found.iter().map(below)))
        };
        let all = places("kubelet --config=/c --v 2 --config-dir /d --pod_manifest_path /of-flag");
        assert_eq!(all.unwrap(), ["root/of-flag", "root/of-config", "root/d/deeper/beside"]);
        assert_eq!(places("--pod-manifest-path=relative").unwrap(), ["cwd/relative"]);
        assert_eq!(places("kubelet --config /none --manifest-url="), Some(Vec::new()));
        for flags in ["--config=/missing", "--config=/url", "--manifest-url=http://pods"] {
            assert_eq!(places(flags), None, "{flags}");
        }
    }
}
