//! Reads the manifests of static pods, from wherever the kubelet's flags and config files say that they are.

use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::shims;
use crate::kernel::{cgroup, drop_ins, if_present, list_folder, process, read_file};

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
    let mut kubelets = running_kubelets(kubelet_root)?;
    let config = kubelet_root.join("config.yaml");
    if kubelets.is_empty() && config.try_exists()? {
        kubelets.push(("/".into(), vec![format!("--config={}", config.display())]));
    }
    if kubelets.is_empty() && !Path::new(K3S_FOLDER).try_exists()? {
        return Ok(None);
    }
    let mut places: Vec<_> = USUAL_FOLDERS.into_iter().chain([K3S_FOLDER]).map(PathBuf::from).collect();
    for (root, arguments) in kubelets {
        let Some(named) = places_of(&root, &arguments)? else { return Ok(None) };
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

/// The root folder and the arguments of each. Any pod can take the name, and a machine can hold several nodes.
fn running_kubelets(kubelet_root: &Path) -> io::Result<Vec<(PathBuf, Vec<String>)>> {
    let identity = |path: &Path| {
        use std::os::unix::fs::MetadataExt;
        io::Result::Ok(if_present(path.metadata())?.map(|folder| (folder.dev(), folder.ino())))
    };
    let mut found = Vec::new();
    for pid in shims::named("kubelet")? {
        let cgroups = process::cgroups(pid)?.unwrap_or_default();
        let is_a_pods = cgroups.split(['/', '\n']).flat_map(cgroup::pod_uids).any(|uid| uid.len() >= 32);
        let root = PathBuf::from(format!("/proc/{pid}/root"));
        if is_a_pods {
            continue;
        }
        let Some(arguments) = process::arguments(pid)? else { continue };
        let its_root = flags(&arguments).into_iter().rfind(|(name, _)| name == "--root-dir");
        let its_root = below(&root, its_root.map_or("/var/lib/kubelet", |(_, path)| path).as_ref());
        if identity(&its_root)? == identity(kubelet_root)? {
            found.push((root, arguments));
        }
    }
    Ok(found)
}

/// Each word with the one after it, which includes every flag with its value.
fn flags(arguments: &[String]) -> Vec<(String, &str)> {
    let words: Vec<_> = arguments.iter().flat_map(|argument| argument.splitn(2, '=')).collect();
    words.windows(2).filter(|pair| !pair[1].is_empty()).map(|pair| (pair[0].replace('_', "-"), pair[1])).collect()
}

fn below(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// Every file or folder of manifests that a kubelet's flags and config files name. None if one is out of reach.
fn places_of(root: &Path, arguments: &[String]) -> io::Result<Option<Vec<PathBuf>>> {
    let (mut places, mut configs) = (Vec::new(), Vec::new());
    for (name, value) in flags(arguments) {
        let path = below(root, value.as_ref());
        match (name.as_str(), value.starts_with('/')) {
            ("--manifest-url", _) | ("--pod-manifest-path" | "--config" | "--config-dir", false) => return Ok(None),
            ("--pod-manifest-path", _) => places.push(path),
            ("--config", _) => configs.push(path),
            ("--config-dir", _) => configs.extend(drop_ins(&path)?),
            _ => {}
        }
    }
    for file in configs {
        let config = read_file(&file)?.and_then(|text| serde_saphyr::from_slice::<KubeletConfig>(&text).ok());
        let Some(config) = config.filter(|config| config.url.as_ref().is_none_or(String::is_empty)) else {
            return Ok(None);
        };
        places.extend(config.path.filter(|path| *path != Path::new("")).map(|path| match path.is_absolute() {
            true => below(root, &path),
            false => file.with_file_name(path),
        }));
    }
    Ok(Some(places))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_place_that_a_kubelet_may_read_is_found_or_the_answer_is_unknown() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("d/deeper")).unwrap();
        let files = [
            ("c", "staticPodPath: /of-config"),
            ("d/deeper/1.conf", r#"{"staticPodPath": "beside"}"#),
            ("none", "maxPods: 10"),
            ("url", "staticPodURL: http://pods"),
        ];
        files.iter().for_each(|(name, text)| fs::write(root.path().join(name), text).unwrap());
        let places = |flags: &str| {
            let found = places_of(root.path(), &flags.split(' ').map(String::from).collect::<Vec<_>>()).unwrap()?;
            let below = |place: &PathBuf| place.strip_prefix(root.path()).unwrap().display().to_string();
            Some(Vec::from_iter(found.iter().map(below)))
        };
        let all = places("kubelet --config=/c --v 2 --config-dir /d --pod_manifest_path /of-flag");
        assert_eq!(all.unwrap(), ["of-flag", "of-config", "d/deeper/beside"]);
        assert_eq!(places("kubelet --config /none --manifest-url="), Some(Vec::new()));
        for flags in ["--config=/missing", "--config=/url", "--manifest-url=http://pods", "--pod-manifest-path=m"] {
            assert_eq!(places(flags), None, "{flags}");
        }
    }
}
