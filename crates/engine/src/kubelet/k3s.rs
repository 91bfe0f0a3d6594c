//! k3s runs the kubelet inside its own process, and hides its command line. So the kubelet's flags are worked out from
//! k3s's config files and its unit.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::{ENDPOINT_FLAG, Kubelet};
use crate::kernel::{IoContext, list_folder, read_file};

pub const PROCESSES: [&str; 2] = ["k3s-server", "k3s-agent"];
pub const DATA_DIR: &str = "/var/lib/rancher/k3s";
/// RKE2 has the same.
pub const CONTAINERD: &str = "/run/k3s/containerd/containerd.sock";
const UNITS: [&str; 2] = [
    "etc/systemd/system/k3s.service",
    "etc/systemd/system/k3s-agent.service",
];

/// `root` is the node's `/`.
pub fn kubelet(root: &Path) -> io::Result<Kubelet> {
    let text = |file: &Path| {
        io::Result::Ok(String::from_utf8_lossy(&read_file(file)?.unwrap_or_default()).into_owned())
    };
    let mut units = String::new();
    for unit in UNITS {
        units += &format!(
            "{}\n{}\n",
            text(&root.join(format!("{unit}.env")))?,
            text(&root.join(unit))?
        );
    }
    let own = Kubelet::with_flags_in(&units);
    let config = own
        .flag("--config")
        .or(own.flag("K3S-CONFIG-FILE"))
        .unwrap_or("/etc/rancher/k3s/config.yaml");
    let config = root.join(config.trim_start_matches('/'));
    let folder = PathBuf::from(format!("{}.d", config.display()));
    let mut files = list_folder(&folder)?;
    files.retain(|file| {
        file.extension()
            .is_some_and(|extension| extension == "yaml" || extension == "yml")
    });
    files.sort();
    files.insert(0, config);
    let mut settings = Map::new();
    for file in &files {
        let keys =
            serde_saphyr::from_str::<Option<Map<_, _>>>(&text(file)?).map_err(io::Error::other);
        merge(
            &mut settings,
            keys.doing("parse", file.display())?.unwrap_or_default(),
        );
    }

    let setting = |key: &str| {
        // A variable's underscores are read as dashes, like a flag's.
        let variable = format!("K3S-{}", key.to_uppercase());
        own.flag(&format!("--{key}"))
            .or_else(|| settings.get(key)?.as_str())
            .or_else(|| own.flag(&variable))
    };
    let is_on = |key: &str| {
        own.args.contains(&format!("--{key}")) || settings.get(key) == Some(&Value::Bool(true))
    };
    let data = setting("data-dir").unwrap_or(DATA_DIR);
    let bundled = if is_on("docker") {
        "/run/k3s/cri-dockerd/cri-dockerd.sock"
    } else {
        CONTAINERD
    };
    let mut name = setting("node-name").map_or_else(super::host_name, Into::into);
    if is_on("with-node-id") {
        name += &format!("-{}", text(&root.join("etc/rancher/node/id"))?.trim());
    }
    let mut args = vec![
        format!("--kubeconfig={data}/agent/kubelet.kubeconfig"),
        format!("--pod-manifest-path={data}/agent/pod-manifests"),
        format!("--hostname-override={name}"),
        format!(
            "{ENDPOINT_FLAG}={}",
            setting("container-runtime-endpoint").unwrap_or(bundled)
        ),
    ];
    let flag = |text: &str| format!("--{}", text.trim_start_matches('-'));
    args.extend(
        listed(settings.get("kubelet-arg"))
            .iter()
            .filter_map(Value::as_str)
            .map(flag),
    );
    // The unit's words were split at `=` too.
    args.extend(
        own.args
            .windows(3)
            .filter(|words| words[0] == "--kubelet-arg")
            .map(|it| flag(&it[1..].join("="))),
    );
    files.push(folder);
    Ok(Kubelet {
        k3s_files: files,
        ..Kubelet::with_args(args)
    })
}

/// A later file replaces a key, or with a `+` after its name adds to it.
fn merge(settings: &mut Map<String, Value>, keys: Map<String, Value>) {
    for (key, value) in keys {
        match key.strip_suffix('+') {
            Some(key) => settings.insert(
                key.into(),
                [listed(settings.get(key)), listed(Some(&value))]
                    .concat()
                    .into(),
            ),
            None => settings.insert(key, value),
        };
    }
}

fn listed(value: Option<&Value>) -> Vec<Value> {
    value
        .map(|value| {
            value
                .as_array()
                .cloned()
                .unwrap_or_else(|| vec![value.clone()])
        })
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::files;

    #[test]
    fn its_files_and_its_unit_give_the_kubelets_flags() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            files::write(root.path().join(path), text.as_bytes(), 0o600).unwrap()
        };
        let flag = |name| {
            kubelet(root.path())
                .unwrap()
                .flag(name)
                .map(String::from)
                .unwrap_or_default()
        };
        assert_eq!(flag(ENDPOINT_FLAG), CONTAINERD);

        write(
            "etc/systemd/system/k3s-agent.service.env",
            "K3S_NODE_NAME='of-env'\n",
        );
        assert_eq!(flag("--hostname-override"), "of-env");
        write(
            "etc/rancher/k3s/config.yaml",
            "\u{feff}node-name: of-file\r\nkubelet-arg: root-dir=/k\r\n",
        );
        write(
            "etc/rancher/k3s/config.yaml.d/z.yaml",
            "kubelet-arg+: [--container-runtime-endpoint=/proxy]",
        );
        write("etc/rancher/k3s/config.yaml.d/z.off", "kubelet-arg: []");
        assert_eq!(
            ["--hostname-override", "--root-dir", ENDPOINT_FLAG].map(flag),
            ["of-file", "/k", "/proxy"]
        );

        let unit = "ExecStart=k3s \\\n agent \\\n\t'--data-dir' \\\n\t'/d' \\\n\t'--kubelet-arg=root-dir=/l' \\\n";
        write("etc/systemd/system/k3s-agent.service", unit);
        assert_eq!(
            ["--kubeconfig", "--root-dir"].map(flag),
            ["/d/agent/kubelet.kubeconfig", "/l"]
        );
        write("etc/rancher/k3s/config.yaml", "node-name: [");
        assert!(
            kubelet(root.path())
                .unwrap_err()
                .to_string()
                .contains("config.yaml")
        );
    }
}
