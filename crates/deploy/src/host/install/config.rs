//! Writes settings into the config file, and leaves the operator's lines and comments alone.

use std::path::PathBuf;

use anyhow::{Context, Result};

use engine::config::Config;
use engine::kubelet::endpoint_of;
use planner::model::Mode;

pub fn parse(config: &str) -> Result<toml::Table> {
    config
        .trim_start_matches('\u{feff}')
        .parse()
        .context("the config file is not TOML")
}

/// The service takes no flags, so each flag becomes a key. A first installation observes.
pub fn with_flags(config: &str, args: &Config) -> Result<String> {
    let path = |path: &Option<PathBuf>| path.as_ref().map(std::path::absolute).transpose();
    let text = |path: Option<PathBuf>| path.map(|path| path.display().to_string());
    let duration = |duration| humantime::format_duration(duration).to_string();
    let table = parse(config)?;
    let mode = args
        .mode
        .or((!table.contains_key("mode")).then_some(Mode::Observe));
    let values = [
        ("mode", mode.map(|mode| mode.to_string())),
        (
            "runtime-endpoint",
            args.runtime_endpoint.as_deref().map(endpoint_of),
        ),
        ("listen", args.listen.as_deref().map(endpoint_of)),
        ("kubeconfig", text(path(&args.kubeconfig)?)),
        ("node-name", args.node_name.clone()),
        ("kubelet-root", text(path(&args.kubelet_root)?)),
        ("state-dir", text(path(&args.state_dir)?)),
        ("patience", args.patience.map(duration)),
        ("status-timeout", args.status_timeout.map(duration)),
        (
            "metrics-address",
            args.metrics_address.map(|address| address.to_string()),
        ),
    ];
    let mut config = config.to_owned();
    for (key, value) in values {
        if let Some(value) =
            value.filter(|value| table.get(key).and_then(toml::Value::as_str) != Some(value))
        {
            set(&mut config, key, value)?;
        }
    }
    Ok(config)
}

fn set(config: &mut String, key: &str, value: String) -> Result<()> {
    let start = config.len() - config.trim_start_matches('\u{feff}').len();
    let value = toml::Value::String(value).to_string();
    match toml::de::DeTable::parse(&config[start..])?
        .get_ref()
        .get(key)
        .map(toml::Spanned::span)
    {
        Some(old) => config.replace_range(start + old.start..start + old.end, &value),
        // At the end it could land inside a table.
        None => config.insert_str(start, &format!("{key} = {value}\n")),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_installation_observes_and_a_later_one_keeps_the_mode() {
        assert_eq!(
            with_flags("", &Config::default()).unwrap(),
            "mode = \"observe\"\n"
        );
        assert_eq!(
            with_flags("mode = 'force'", &Config::default()).unwrap(),
            "mode = 'force'"
        );
    }

    #[test]
    fn comments_and_tables_stay() {
        let args = Config {
            mode: Some(Mode::Repair),
            node_name: Some("a\"b".into()),
            ..Config::default()
        };
        let edited = with_flags(
            "\u{feff}# ours\r\nmode = 'observe' # for now\r\n[repairs]\r\nthaw = false\r\n",
            &args,
        );
        let expected = "\u{feff}node-name = 'a\"b'\n# ours\r\nmode = \"repair\" # for now\r\n[repairs]\r\nthaw = false\r\n";
        assert_eq!(edited.unwrap(), expected);
    }
}
