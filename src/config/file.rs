//! The TOML config file.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Deserializer, de::Error};

use crate::model::{Mode, Policy, Repair};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ConfigFile {
    #[serde(deserialize_with = "endpoint")]
    pub listen: Option<PathBuf>,
    #[serde(deserialize_with = "endpoint")]
    pub runtime_endpoint: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    pub node_name: Option<String>,
    pub kubelet_root: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub mode: Option<Mode>,
    #[serde(deserialize_with = "duration")]
    pub patience: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub status_timeout: Option<Duration>,
    #[serde(deserialize_with = "address")]
    pub metrics_address: Option<SocketAddr>,
    pub max_repairs_per_minute: Option<NonZeroU32>,
    pub repairs: BTreeMap<Repair, bool>,
}

impl ConfigFile {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let line = |offset: usize| 1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count();
        let text = str::from_utf8(bytes)
            .map_err(|error| anyhow!("line {}: not UTF-8; save the file as UTF-8", line(error.valid_up_to())))?;
        toml::from_str(text).map_err(|error| match error.span() {
            Some(span) => anyhow!("line {}: {}", line(span.start), error.message()),
            None => error.into(),
        })
    }

    pub fn policy(&self) -> Policy {
        let default = Policy::default();
        Policy {
            mode: self.mode.unwrap_or(default.mode),
            patience: self.patience.unwrap_or(default.patience),
            disabled: self.repairs.iter().filter(|(_, on)| !**on).map(|(kind, _)| *kind).collect(),
            max_repairs_per_minute: self.max_repairs_per_minute.map_or(default.max_repairs_per_minute, Into::into),
            ..default
        }
    }

    /// The settings that say which node, runtime and folders are meant.
    pub fn places(&self) -> impl PartialEq {
        (&self.listen, &self.runtime_endpoint, &self.kubeconfig, &self.node_name, &self.kubelet_root, &self.state_dir)
    }

    pub fn allows_more_than(&self, other: &Self) -> bool {
        let mut lowered = self.clone();
        lowered.lower_to(other);
        lowered.policy() != self.policy()
    }

    /// Allows only what `other` does too.
    pub fn lower_to(&mut self, other: &Self) {
        let (own, other) = (self.policy(), other.policy());
        self.mode = Some(own.mode.min(other.mode));
        self.patience = Some(own.patience.max(other.patience));
        self.max_repairs_per_minute = NonZeroU32::new(own.max_repairs_per_minute.min(other.max_repairs_per_minute));
        self.repairs.extend(other.disabled.into_iter().map(|kind| (kind, false)));
    }

    /// Takes each line of a broken file that can be read by itself.
    pub fn salvage(&mut self, text: &str) {
        for line in text.lines() {
            let parsed = Self::parse(line.as_bytes()).or_else(|_| Self::parse(format!("[repairs]\n{line}").as_bytes()));
            self.overlay(parsed.unwrap_or_default());
        }
    }

    pub fn overlay(&mut self, top: Self) {
        let mut base = std::mem::take(self);
        base.repairs.extend(top.repairs);
        *self = Self {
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
            repairs: base.repairs,
        };
    }
}

fn endpoint<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    super::socket_path(&String::deserialize(from)?).map(Some).map_err(D::Error::custom)
}

fn address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    super::socket_address(&String::deserialize(from)?).map(Some).map_err(D::Error::custom)
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let value = toml::Value::deserialize(from)?;
    (value.as_str().and_then(|text| humantime::parse_duration(text).ok()).map(Some)).ok_or_else(|| {
        D::Error::custom(format!("{value} is no duration: write it with a unit, like \"30s\" or \"2m\""))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(text: &[u8]) -> String {
        ConfigFile::parse(text).unwrap_err().to_string()
    }

    #[test]
    fn crlf_and_a_bom_read_the_same() {
        let plain = ConfigFile::parse(b"mode = \"force\"\npatience = \"5s\"\n").unwrap();
        assert_eq!(plain.patience, Some(Duration::from_secs(5)));
        assert_eq!(ConfigFile::parse(b"\xef\xbb\xbfmode = \"force\"\r\npatience = \"5s\"\r\n").unwrap(), plain);
    }

    #[test]
    fn the_manuals_example_shows_the_defaults() {
        let manual = include_str!("../../docs/commands.md");
        let example = manual.split("```").find_map(|block| block.strip_prefix("toml")).unwrap();
        let settings = |file| {
            let mut settings = crate::config::Settings::of_file(&Default::default(), file);
            settings.source.in_force = ConfigFile::default();
            format!("{settings:?}")
        };
        assert_eq!(settings(ConfigFile::parse(example.as_bytes()).unwrap()), settings(ConfigFile::default()));
    }

    #[test]
    fn errors_name_the_line() {
        assert!(error(b"mode = 'force'\npatiense = '5s'").starts_with("line 2: unknown field `patiense`"));
        assert!(error(b"\n\npatience = '5 parsecs'").starts_with("line 3: \"5 parsecs\" is no duration"));
        assert!(error(b"patience = 5").starts_with("line 1: 5 is no duration"));
        assert!(error(b"[repairs]\nthaw = true\nthow = false").starts_with("line 3: unknown variant `thow`"));
        assert!(error(b"\n# caf\xe9").starts_with("line 2: not UTF-8"));
        assert!(error(b"\xff\xfem\0").starts_with("line 1: not UTF-8"));
    }
}
