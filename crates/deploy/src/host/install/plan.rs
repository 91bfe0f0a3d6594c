//! Works out which files an installation changes. It changes none.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::endpoint;
use super::{Options, UNIT_FOLDER, config, leaving, unit};
use crate::host::systemctl::{self, KUBELET, SERVICE, SOCKET};
use engine::config::{Config, DEFAULT_CONFIG, Discovery, Settings};
use engine::kubelet::{Kubelet, same_socket};
use engine::store::files;
use engine::store::install::{Edit, INSTALL_RECORD, InstallRecord};

/// The paths that the units name.
const PACKAGED_BINARY: &str = "/usr/bin/cri-janitor";
const PACKAGED_SOCKET: &str = "/run/cri-janitor/cri.sock";

/// A file's new content, or `None` to remove it.
pub struct Change {
    pub path: PathBuf,
    pub content: Option<Vec<u8>>,
    pub mode: u32,
}

pub struct Plan {
    pub settings: Settings,
    /// Where the service's binary will be, and its bytes.
    pub binary: PathBuf,
    pub program: Vec<u8>,
    pub changes: Vec<Change>,
    pub kubelet_edits: Vec<Edit>,
    pub kubelet_unit: String,
}

/// The flags, completed with what the running kubelet knows and the service could not find out at boot.
pub fn complete_args(args: &Config) -> Result<Config> {
    let guessed = Settings::resolve(args)?;
    let file = config::parse(&config_text(args, &guessed)?)?;
    let mut args = guessed.source.flags_and_recalled_places();
    let now = Discovery::now();
    let at_boot = Discovery::at_boot();
    let is_on_the_runtime = match Kubelet::find()? {
        Some(kubelet) => !same_socket(&kubelet.endpoint()?.0, &guessed.listen),
        None => false,
    };
    if !file.contains_key("runtime-endpoint")
        && (is_on_the_runtime || Path::new(INSTALL_RECORD).exists())
    {
        args.runtime_endpoint.get_or_insert(guessed.runtime_socket);
    }
    fn differing<T: PartialEq>(now: T, at_boot: T, is_set: bool) -> Option<T> {
        (now != at_boot && !is_set).then_some(now)
    }
    let has = |key| file.contains_key(key);
    Ok(args.over(&Config {
        kubeconfig: differing(now.kubeconfig(), at_boot.kubeconfig(), has("kubeconfig")),
        kubelet_root: differing(
            now.kubelet_root(),
            at_boot.kubelet_root(),
            has("kubelet-root"),
        ),
        node_name: differing(now.node_name(), at_boot.node_name(), has("node-name")),
        ..Config::default()
    }))
}

/// A file that is lost is written again as it last was.
fn config_text(args: &Config, settings: &Settings) -> Result<String> {
    match settings.source.text() {
        Some(text) => Ok(text.into()),
        None => Ok(files::read_text(args.config_path())?.unwrap_or_default()),
    }
}

pub fn make(args: &Config, options: &Options) -> Result<Plan> {
    let mut settings = Settings::resolve(args)?;
    if let Some(trouble) = settings
        .source
        .trouble()
        .filter(|_| settings.source.is_partial())
    {
        bail!("{trouble}. An installation would write over it");
    }
    let config = config::with_flags(&config_text(args, &settings)?, args)?;
    settings.policy.mode = config::parse(&config)?["mode"].clone().try_into()?;
    let mut record = InstallRecord::load()?.unwrap_or_else(|| InstallRecord {
        listen: settings.listen.clone(),
        ..<_>::default()
    });
    ensure!(
        record.listen == settings.listen,
        "the proxy is installed at {}; run `cri-janitor uninstall` before moving it",
        record.listen.display()
    );
    let kubelet = Kubelet::find()?;
    let running_unit = kubelet.as_ref().map(unit::of).transpose()?.flatten();
    let kubelet_edits = match options.service_only {
        true => Vec::new(),
        false => match kubelet {
            // It exits while a broken proxy is in its path, and a new version must be able to mend that.
            None if leaving::mention(&[], None, &settings.listen)?.is_some() => Vec::new(),
            kubelet => {
                endpoint::to_proxy(kubelet.as_ref(), running_unit.as_deref(), &settings.listen)?
            }
        },
    };

    let source = &options.binary;
    let program =
        files::read(source)?.with_context(|| format!("{} does not exist", source.display()))?;
    let folder = options
        .bin_dir
        .as_deref()
        .unwrap_or_else(|| usual_bin_dir());
    let binary = if source == Path::new(PACKAGED_BINARY) {
        source.clone()
    } else {
        folder.join("cri-janitor")
    };
    let mut changes = service_files(&binary, &settings.listen, &record)?;
    changes.push(Change {
        path: binary.clone(),
        content: Some(program.clone()),
        mode: 0o755,
    });
    for obsolete in record.created.clone() {
        if changes.iter().all(|change| change.path != obsolete) {
            record.created.remove(&obsolete);
            changes.push(Change {
                path: obsolete,
                content: None,
                mode: 0,
            });
        }
    }
    for change in changes.iter().filter(|change| change.content.is_some()) {
        if !change
            .path
            .try_exists()
            .with_context(|| format!("cannot read {}", change.path.display()))?
        {
            record.created.insert(change.path.clone());
        }
    }

    let old_config = files::read_text(DEFAULT_CONFIG)?;
    record.own_config =
        (old_config.is_none() || old_config == record.own_config).then(|| config.clone());
    if !kubelet_edits.is_empty() {
        record.kubelet_edits.clone_from(&kubelet_edits);
        record.kubelet_unit = running_unit.clone().filter(|unit| unit != KUBELET);
    }
    let kubelet_unit = running_unit
        .or(record.kubelet_unit.clone())
        .unwrap_or(KUBELET.into());
    record.format = 1;
    record.runtime_socket = settings.runtime_socket.clone();
    changes.push(Change {
        path: DEFAULT_CONFIG.into(),
        content: Some(config.into()),
        mode: 0o644,
    });
    changes.insert(
        0,
        Change {
            path: INSTALL_RECORD.into(),
            content: Some(serde_json::to_vec_pretty(&record)?),
            mode: 0o600,
        },
    );
    changes.retain(|change| files::read(&change.path).ok().as_ref() != Some(&change.content));
    Ok(Plan {
        settings,
        binary,
        program,
        changes,
        kubelet_edits,
        kubelet_unit,
    })
}

/// Container-Optimized OS and Flatcar keep `/usr` read-only.
fn usual_bin_dir() -> &'static Path {
    let folders = ["/usr/local/bin", "/home/kubernetes/bin", "/opt/bin"].map(Path::new);
    let is_writable =
        |folder: &&Path| nix::unistd::access(*folder, nix::unistd::AccessFlags::W_OK).is_ok();
    folders.into_iter().find(is_writable).unwrap_or(folders[0])
}

/// The units, unless a package or the node's image brought them, and drop-ins for paths other than theirs.
fn service_files(binary: &Path, listen: &Path, record: &InstallRecord) -> Result<Vec<Change>> {
    let units = Path::new(UNIT_FOLDER);
    let file = |name: &str, text: &str| Change {
        path: units.join(name),
        content: Some(text.into()),
        mode: 0o644,
    };
    let mut files = vec![
        file(
            SERVICE,
            include_str!("../../../../../systemd/cri-janitor.service"),
        ),
        file(
            SOCKET,
            include_str!("../../../../../systemd/cri-janitor.socket"),
        ),
    ];
    if systemctl::is_known(SERVICE)? {
        files.retain(|unit| record.created.contains(&unit.path));
    }
    if binary != Path::new(PACKAGED_BINARY) {
        let binary = plain(binary)?;
        let text = format!(
            "[Service]\nExecStart=\nExecStart={binary} serve\nExecReload=\nExecReload={binary} reload --binary {binary}\n"
        );
        files.push(file("cri-janitor.service.d/10-binary.conf", &text));
    }
    if listen != Path::new(PACKAGED_SOCKET) {
        let text = format!("[Socket]\nListenStream=\nListenStream={}\n", plain(listen)?);
        files.push(file("cri-janitor.socket.d/10-listen.conf", &text));
    }
    Ok(files)
}

/// The path as text that means the same in a unit, in YAML and among flags.
fn plain(path: &Path) -> Result<&str> {
    let is_plain = |text: &&str| {
        text.chars()
            .all(|each| each.is_ascii_alphanumeric() || "/._-".contains(each))
    };
    (path
        .to_str()
        .filter(is_plain)
        .filter(|_| path.is_absolute()))
    .with_context(|| {
        format!("{path:?} must be an absolute path of letters, digits and / . _ - only")
    })
}
