//! The TOML config file.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Deserializer, de::Error};

use crate::model::{Mode, Repair};

#[derive(Debug, Default, PartialEq, Deserialize)]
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
    /// A file that was asked for must exist; the default one need not.
    pub fn load(asked_for: Option<&Path>) -> Result<Self> {
        let path = asked_for.unwrap_or(Path::new(super::DEFAULT_CONFIG));
        match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound && asked_for.is_none() => Ok(Self::default()),
            read => (read.map_err(Into::into).and_then(|bytes| Self::parse(&bytes)))
                .with_context(|| format!("config file {}", path.display())),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            bail!("it is saved as UTF-16; save it as UTF-8");
        }
        let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
        let line = |offset: usize| 1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count();
        let text = str::from_utf8(bytes)
            .map_err(|error| anyhow!("line {}: not UTF-8; save the file as UTF-8", line(error.valid_up_to())))?;
        toml::from_str(text).map_err(|error| match error.span() {
            Some(span) => anyhow!("line {}: {}", line(span.start), error.message()),
            None => error.into(),
        })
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
        let settings = |file| format!("{:?}", crate::config::Settings::merge(&Default::default(), file));
        assert_eq!(settings(ConfigFile::parse(example.as_bytes()).unwrap()), settings(ConfigFile::default()));
    }

    #[test]
    fn errors_name_the_line() {
        assert!(error(b"mode = 'force'\npatiense = '5s'").starts_with("line 2: unknown field `patiense`"));
        assert!(error(b"\n\npatience = '5 parsecs'").starts_with("line 3: \"5 parsecs\" is no duration"));
        assert!(error(b"patience = 5").starts_with("line 1: 5 is no duration"));
        assert!(error(b"[repairs]\nthaw = true\nthow = false").starts_with("line 3: unknown variant `thow`"));
        assert!(error(b"\n# caf\xe9").starts_with("line 2: not UTF-8"));
        assert!(error(b"\xff\xfem\0").contains("UTF-16"));
    }
}
