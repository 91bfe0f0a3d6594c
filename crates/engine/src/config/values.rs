//! What the operator has set: in the flags that every command on a node takes, or in the TOML config file.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Deserializer, de::Error};

use super::DEFAULT_CONFIG;
use planner::model::{LONGEST_WAIT, Mode, PodRules, PodSelector, Policy, Repair};

#[derive(Clone, Debug, Default, PartialEq, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// The socket that the kubelet connects to [default: unix:///run/cri-janitor/cri.sock; in front of CRI-O,
    /// unix:///run/cri-janitor/run/crio/crio.sock]
    #[arg(long, value_name = "ENDPOINT", value_parser = socket_path)]
    #[serde(deserialize_with = "endpoint")]
    pub listen: Option<PathBuf>,
    /// The runtime's socket [default: the kubelet's; behind the proxy, the one that it had]
    #[arg(long, value_name = "ENDPOINT", value_parser = socket_path)]
    #[serde(deserialize_with = "endpoint")]
    pub runtime_endpoint: Option<PathBuf>,
    /// The kubelet's kubeconfig [default: the kubelet's --kubeconfig]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// This node's name in the cluster [default: the kubelet's --hostname-override, or the host name]
    #[arg(long, value_name = "NAME")]
    pub node_name: Option<String>,
    /// Where the kubelet keeps its pods [default: its --root-dir]
    #[arg(long, value_name = "DIR")]
    pub kubelet_root: Option<PathBuf>,
    /// Where the action log and saved metadata are kept [default: /var/lib/cri-janitor]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// How much may be changed [default: repair]
    #[arg(long, ignore_case = true)]
    pub mode: Option<Mode>,
    /// How long a CSI driver or a hung process gets before the janitor steps in [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    #[serde(deserialize_with = "duration")]
    pub patience: Option<Duration>,
    /// How long a status call may take before the proxy answers for the runtime [default: 3s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    #[serde(deserialize_with = "duration")]
    pub status_timeout: Option<Duration>,
    /// Where metrics and health are served; a bare :PORT is on loopback [default: 127.0.0.1:9464]
    #[arg(long, value_name = "HOST:PORT", value_parser = socket_address)]
    #[serde(deserialize_with = "address")]
    pub metrics_address: Option<SocketAddr>,
    /// A TOML file of settings, which flags override [default: /etc/cri-janitor/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    #[arg(skip)]
    pub max_repairs_per_minute: Option<NonZeroU32>,
    #[arg(skip)]
    pub repairs: BTreeMap<Repair, bool>,
    #[arg(skip)]
    #[serde(deserialize_with = "selectors")]
    pub skip: BTreeSet<PodSelector>,
    #[arg(skip)]
    #[serde(deserialize_with = "selectors")]
    pub force: BTreeSet<PodSelector>,
    /// Whether a pod's own `cri-janitor/skip` annotation counts.
    #[arg(skip)]
    pub skip_annotation: Option<bool>,
    /// The token of the agent's pod.
    #[arg(skip)]
    #[serde(skip)]
    pub token_file: Option<PathBuf>,
    #[arg(skip)]
    #[serde(skip)]
    pub pod: Option<PodConfig>,
}

/// What a process took along from the agent's pod when it entered the host.
#[derive(Clone, Debug, PartialEq)]
pub struct PodConfig {
    /// Leads to the pod's config file from the host. None if its folder does not exist.
    pub config_file: Option<PathBuf>,
    pub node_name: Option<String>,
}

impl Config {
    pub fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let line = |offset: usize| {
            1 + bytes
                .iter()
                .take(offset)
                .filter(|byte| **byte == b'\n')
                .count()
        };
        let text = str::from_utf8(bytes).map_err(|error| {
            anyhow!(
                "line {}: not UTF-8; save the file as UTF-8",
                line(error.valid_up_to())
            )
        })?;
        toml::from_str(text).map_err(|error| match error.span().map(|span| line(span.start)) {
            Some(line) => anyhow!(
                "line {line}: {}",
                usual_slip(text, line).unwrap_or_else(|| error.message().into())
            ),
            None => error.into(),
        })
    }

    pub fn policy(&self) -> Policy {
        let default = Policy::default();
        Policy {
            mode: self.mode.unwrap_or(default.mode),
            patience: self.patience.unwrap_or(default.patience),
            disabled: self
                .repairs
                .iter()
                .filter(|(_, on)| !**on)
                .map(|(kind, _)| *kind)
                .collect(),
            max_repairs_per_minute: self
                .max_repairs_per_minute
                .map_or(default.max_repairs_per_minute, Into::into),
            rules: PodRules {
                skip: self.skip.clone(),
                force: self.force.clone(),
                ignores_annotation: self.skip_annotation == Some(false),
            },
            ..default
        }
    }

    /// The settings that say which node, runtime and folders are meant.
    pub fn places(&self) -> Self {
        let Self {
            listen,
            runtime_endpoint,
            kubeconfig,
            node_name,
            kubelet_root,
            state_dir,
            ..
        } = self.clone();
        Self {
            listen,
            runtime_endpoint,
            kubeconfig,
            node_name,
            kubelet_root,
            state_dir,
            ..Self::default()
        }
    }

    /// With `base` where this one is silent.
    pub fn over(&self, base: &Self) -> Self {
        let top = self.clone();
        let base = base.clone();
        Self {
            listen: top.listen.or(base.listen),
            runtime_endpoint: top.runtime_endpoint.or(base.runtime_endpoint),
            kubeconfig: top.kubeconfig.or(base.kubeconfig),
            node_name: top.node_name.or(base.node_name),
            kubelet_root: top.kubelet_root.or(base.kubelet_root),
            state_dir: top.state_dir.or(base.state_dir),
            mode: top.mode.or(base.mode),
            patience: top.patience.or(base.patience),
            status_timeout: top.status_timeout.or(base.status_timeout),
            metrics_address: top.metrics_address.or(base.metrics_address),
            max_repairs_per_minute: top.max_repairs_per_minute.or(base.max_repairs_per_minute),
            repairs: base.repairs.into_iter().chain(top.repairs).collect(),
            skip: &top.skip | &base.skip,
            force: &top.force | &base.force,
            skip_annotation: top.skip_annotation.or(base.skip_annotation),
            config: top.config,
            token_file: top.token_file,
            pod: top.pod,
        }
    }
}

/// Two mistakes whose cause the parser's own words do not name.
fn usual_slip(text: &str, number: usize) -> Option<String> {
    let mut lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .take(number)
        .collect::<Vec<_>>();
    let line = lines.pop()?;
    let key = line.split([':', '=']).next()?.trim();
    if line == "---"
        || (line[key.len()..].trim_start().starts_with(':') && !key.contains([' ', '"', '\'']))
    {
        return Some("this looks like YAML, but the file is TOML: write `key = \"value\"`".into());
    }
    let table = lines.iter().rfind(|line| line.starts_with('['))?;
    let is_a_setting = line.contains('=') && toml::from_str::<Config>(line).is_ok();
    is_a_setting.then(|| {
        format!(
            "`{key}` stands below {table}, and so counts as part of it: move the line above that"
        )
    })
}

fn socket_path(endpoint: &str) -> Result<PathBuf, String> {
    let path = match endpoint.split_once("://") {
        Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => path,
        _ => endpoint,
    };
    let socket = path.starts_with('/').then(|| path.into());
    socket.ok_or_else(|| {
        format!("{endpoint:?} is no Unix socket endpoint: write unix:///absolute/path")
    })
}

pub fn socket_address(address: &str) -> Result<SocketAddr, String> {
    let numeric = match address.to_lowercase().rsplit_once(':') {
        Some(("" | "localhost", port)) => format!("127.0.0.1:{port}"),
        // A manifest puts brackets around the node's address, in case that is IPv6.
        Some((host, port)) if !host.contains(':') => {
            format!("{}:{port}", host.trim_matches(['[', ']']))
        }
        _ => address.to_owned(),
    };
    numeric
        .parse()
        .map_err(|_| format!("{address:?} is no address: write IP:PORT, or :PORT for loopback"))
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    // humantime alone would read "2M" as two months.
    match humantime::parse_duration(&text.to_lowercase()) {
        Ok(duration) if duration <= LONGEST_WAIT => Ok(duration),
        Ok(_) => Err(format!("{text:?} is too long: write at most \"100y\"")),
        Err(_) => Err(no_duration(format_args!("{text:?}"))),
    }
}

fn no_duration(value: impl std::fmt::Display) -> String {
    format!("{value} is no duration: write it with a unit, like \"30s\" or \"2m\"")
}

fn endpoint<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    socket_path(&String::deserialize(from)?)
        .map(Some)
        .map_err(D::Error::custom)
}

fn selectors<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeSet<PodSelector>, D::Error> {
    let rules = BTreeSet::<PodSelector>::deserialize(from)?;
    let is_empty = rules.contains(&PodSelector::default());
    if is_empty {
        Err(D::Error::custom("a rule needs a namespace or labels"))
    } else {
        Ok(rules)
    }
}

fn address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    socket_address(&String::deserialize(from)?)
        .map(Some)
        .map_err(D::Error::custom)
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let value = toml::Value::deserialize(from)?;
    let text = value.as_str().ok_or_else(|| no_duration(&value));
    text.and_then(parse_duration)
        .map(Some)
        .map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(text: &[u8]) -> String {
        Config::parse(text).unwrap_err().to_string()
    }

    #[test]
    fn crlf_and_a_bom_read_the_same() {
        let plain = Config::parse(b"mode = \"force\"\npatience = \"5s\"\n").unwrap();
        assert_eq!(plain.patience, Some(Duration::from_secs(5)));
        assert_eq!(
            Config::parse(b"\xef\xbb\xbfmode = \"force\"\r\npatience = \"5s\"\r\n").unwrap(),
            plain
        );
    }

    #[test]
    fn the_manuals_example_shows_the_defaults() {
        let manual = include_str!("../../../../docs/commands.md");
        let example = manual
            .split("```")
            .find_map(|block| block.strip_prefix("toml"))
            .unwrap();
        let settings = |config: Config| {
            let settings = crate::config::Settings::without_file(&config);
            format!(
                "{:?}",
                crate::config::Settings {
                    source: Default::default(),
                    ..settings
                }
            )
        };
        assert_eq!(
            settings(Config::parse(example.as_bytes()).unwrap()),
            settings(Config::default())
        );
    }

    #[test]
    fn endpoints_and_addresses_are_checked() {
        assert_eq!(socket_path("unix:///run/a.sock"), Ok("/run/a.sock".into()));
        assert!(
            socket_path("tcp://localhost:1")
                .unwrap_err()
                .contains("unix:///absolute/path")
        );
        assert_eq!(socket_address(":80"), Ok(([127, 0, 0, 1], 80).into()));
        assert_eq!(
            socket_address("[10.0.0.1]:80"),
            Ok(([10, 0, 0, 1], 80).into())
        );
        assert!(socket_address("[::1]:80").is_ok() && socket_address("80").is_err());
    }

    #[test]
    fn values_are_read_in_any_letter_case() {
        #[derive(clap::Parser)]
        struct Flags {
            #[command(flatten)]
            config: Config,
        }
        let file = |text: &str| Config::parse(text.as_bytes()).unwrap();
        let lower = file(
            "mode = 'observe'\npatience = '2m'\nlisten = 'unix:///A'\nmetrics-address = 'localhost:1'",
        );
        let upper = file(
            "mode = 'OBSERVE'\npatience = '2M'\nlisten = 'UNIX:///A'\nmetrics-address = 'LOCALHOST:1'",
        );
        let flags = "cri-janitor --mode Observe --patience 2M --listen Unix:///A --metrics-address LocalHost:1";
        assert_eq!(upper, lower);
        assert_eq!(
            <Flags as clap::Parser>::parse_from(flags.split(' ')).config,
            lower
        );
        assert!(
            file("skip = [{namespace = 'DB'}]")
                .policy()
                .rules
                .skips("db", Some(&Default::default()))
        );
    }

    #[test]
    fn errors_name_the_line() {
        assert!(
            error(b"mode = 'force'\npatiense = '5s'")
                .starts_with("line 2: unknown field `patiense`")
        );
        assert!(
            error(b"\n\npatience = '5 parsecs'")
                .starts_with("line 3: \"5 parsecs\" is no duration")
        );
        assert!(error(b"\n[[force]]").starts_with("line 2: a rule needs a namespace or labels"));
        assert!(
            error(b"[[skip]]\nnamespaces = ['a']")
                .starts_with("line 2: unknown field `namespaces`")
        );
        assert!(error(b"# YAML\nmode: force").starts_with("line 2: this looks like YAML"));
        assert!(
            error(b"[repairs]\nthaw = true\nmode = 'force'")
                .starts_with("line 3: `mode` stands below [repairs]")
        );
        assert!(error(b"patience = '500000000000y'").contains("too long"));
        assert!(error(b"mode = 'watch'").starts_with("line 1: \"watch\" is no mode"));
        assert!(error(b"patience = 5").starts_with("line 1: 5 is no duration"));
        assert!(
            error(b"[repairs]\nthaw = true\nthow = false")
                .starts_with("line 3: unknown variant `thow`")
        );
        assert!(error(b"\n# caf\xe9").starts_with("line 2: not UTF-8"));
        assert!(error(b"\xff\xfem\0").starts_with("line 1: not UTF-8"));
    }
}
