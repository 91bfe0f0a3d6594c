//! Edits the runtime endpoint in kubeadm's files, and no other byte of them.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::host::systemctl;
use crate::kubelet::{ENDPOINT_FLAG, ENDPOINT_KEY, Kubelet, Source, endpoint_in, endpoint_of, same_socket, socket_of};
use crate::store::files;

const FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
const CONFIG: &str = "/var/lib/kubelet/config.yaml";
/// `kubeadm upgrade` copies the endpoint from here to the config file.
const INSTANCE_CONFIG: &str = "/var/lib/kubelet/instance-config.yaml";
pub(super) const KUBEADM_FILES: [(&str, &str); 3] =
    [(FLAGS, ENDPOINT_FLAG), (CONFIG, ENDPOINT_KEY), (INSTANCE_CONFIG, ENDPOINT_KEY)];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub path: PathBuf,
    pub before: String,
    pub after: String,
}

impl Edit {
    pub fn make(&self) -> Result<()> {
        let is_unchanged = files::read_text(&self.path)?.as_ref() == Some(&self.before);
        ensure!(is_unchanged, "someone else has just changed {}; run this again", self.path.display());
        files::write(&self.path, self.after.as_bytes(), 0o644)
    }
}

/// The edits that point the kubelet at `listen`; none if it is there. Fails if kubeadm's files do not decide that.
pub fn to_proxy(kubelet: Option<&Kubelet>, listen: &Path) -> Result<Vec<Edit>> {
    let endpoint = endpoint_of(listen);
    let kubelet = match kubelet {
        Some(kubelet) if same_socket(&kubelet.endpoint()?.0, listen) => return Ok(Vec::new()),
        Some(kubelet) => kubelet,
        None => bail!(refusal("no kubelet is running", &endpoint)),
    };
    if let Some(reason) = foreign_layout(kubelet)? {
        bail!(refusal(&reason, &endpoint));
    }
    let mut edits = edit_files(|_, text, key| Some(replace(text, key, |_| true, &endpoint)))?;
    if edits.is_empty() {
        let start = "KUBELET_KUBEADM_ARGS=\"";
        let with_flag = format!("{start}{ENDPOINT_FLAG}={endpoint} ");
        edits = edit_files(|_, text, key| (key == ENDPOINT_FLAG).then(|| text.replacen(start, &with_flag, 1)))?;
    }
    ensure!(!edits.is_empty(), refusal(&format!("{FLAGS} sets no KUBELET_KUBEADM_ARGS"), &endpoint));
    Ok(edits)
}

fn foreign_layout(kubelet: &Kubelet) -> Result<Option<String>> {
    let Some(flags) = files::read_text(FLAGS)?.filter(|_| kubelet.flag("--config") == Some(CONFIG)) else {
        return Ok(Some("kubeadm did not set this kubelet up".into()));
    };
    if !systemctl::is_main_process(systemctl::KUBELET, kubelet.pid)? {
        return Ok(Some("this kubelet is not the main process of kubelet.service".into()));
    }
    // Up to 1.23 the kubelet ignores the endpoint unless it is told that the runtime is remote.
    if kubelet.flag("--network-plugin").is_some() && kubelet.flag("--container-runtime") != Some("remote") {
        return Ok(Some("this kubelet uses its built-in dockershim".into()));
    }
    let from_kubeadm: Vec<_> = values(&flags, ENDPOINT_FLAG).into_iter().map(|value| &flags[value]).collect();
    Ok(match kubelet.endpoint()?.1 {
        _ if kubelet.flag_values(ENDPOINT_FLAG) != from_kubeadm => {
            Some(format!("the running kubelet's {ENDPOINT_FLAG} is not the one in {FLAGS}"))
        }
        Source::File(file) if file != Path::new(CONFIG) => Some(format!("{} sets the endpoint", file.display())),
        _ => None,
    })
}

fn refusal(reason: &str, endpoint: &str) -> String {
    format!(
        "cannot point the kubelet at the proxy: {reason}. Nothing was changed.\n\
         Run `cri-janitor install --service-only`, add this at the end of the kubelet's flags, and restart it:\n\
         \x20   {ENDPOINT_FLAG}={endpoint}"
    )
}

/// The edits that point the kubelet back. A file that nobody changed since `made` gets its old bytes.
pub fn to_runtime(made: &[Edit], listen: &Path, runtime_socket: &Path) -> Result<Vec<Edit>> {
    let is_proxy = |value: &str| same_socket(&socket_of(value), listen);
    edit_files(|path, text, key| match made.iter().find(|edit| edit.path == path && edit.after == text) {
        Some(edit) => Some(edit.before.clone()),
        None => Some(replace(text, key, is_proxy, &endpoint_of(runtime_socket))),
    })
}

fn edit_files(edit: impl Fn(&Path, &str, &str) -> Option<String>) -> Result<Vec<Edit>> {
    let mut edits = Vec::new();
    for (name, key) in KUBEADM_FILES {
        let Some(before) = files::read_text(name)? else { continue };
        // A link stays a link.
        let path = Path::new(name).canonicalize()?;
        let Some(after) = edit(&path, &before, key).filter(|after| *after != before) else { continue };
        if key == ENDPOINT_KEY {
            endpoint_in(&after).with_context(|| format!("{name} would not parse after the edit"))?;
        }
        edits.push(Edit { path, before, after });
    }
    Ok(edits)
}

fn replace(text: &str, key: &str, chosen: impl Fn(&str) -> bool, new: &str) -> String {
    let mut edited = text.to_owned();
    for value in values(text, key).into_iter().rev().filter(|value| chosen(&text[value.clone()])) {
        edited.replace_range(value, new);
    }
    edited
}

/// Where the values of a flag, a YAML key or a JSON key stand, without their quotes. Empty ones are left out.
pub(super) fn values(text: &str, key: &str) -> Vec<Range<usize>> {
    let is_quote = |character| matches!(character, '"' | '\'');
    let value_after = |(start, _): (usize, &str)| {
        let line = &text[text[..start].rfind('\n').map_or(0, |newline| newline + 1)..start];
        let after_key = text[start + key.len()..].trim_start_matches(is_quote);
        let value = after_key.trim_start_matches([' ', '\t', '=', ':']);
        let in_comment = line.trim_start().starts_with('#') || line.contains(" #");
        if in_comment || value.len() == after_key.len() || value.starts_with(['#', '-']) {
            return None;
        }
        let value = value.strip_prefix(is_quote).unwrap_or(value);
        let is_end = |character: char| character.is_whitespace() || is_quote(character) || ",}]".contains(character);
        let start = text.len() - value.len();
        Some(start..start + value.find(is_end).unwrap_or(value.len())).filter(|value| !value.is_empty())
    };
    text.match_indices(key).filter_map(value_after).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_value_changes_in_each_syntax() {
        for (key, text) in [
            (ENDPOINT_FLAG, "KUBELET_KUBEADM_ARGS=\"--v=2 --container-runtime-endpoint=@\"\n"),
            (ENDPOINT_FLAG, "A='--container-runtime-endpoint @ --v=2'\n# A=--container-runtime-endpoint=/old\n"),
            (ENDPOINT_KEY, "a: b\r\ncontainerRuntimeEndpoint: @ # was containerRuntimeEndpoint: x\r\nc: d\r\n"),
            (ENDPOINT_KEY, "containerRuntimeEndpoint: \"@\""),
            (ENDPOINT_KEY, r#"{"é":1,"containerRuntimeEndpoint":"@","containerRuntimeEndpointX":"y"}"#),
        ] {
            let edited = replace(&text.replace('@', "unix:///run/a.sock"), key, |_| true, "unix:///b");
            assert_eq!(edited, text.replace('@', "unix:///b"));
        }
    }

    #[test]
    fn an_empty_value_does_not_swallow_what_follows() {
        assert!(values("containerRuntimeEndpoint: \"\"\nkind: x", ENDPOINT_KEY).is_empty());
        assert!(values("containerRuntimeEndpoint:\nkind: x", ENDPOINT_KEY).is_empty());
        assert!(values("--container-runtime-endpoint= --v=2", ENDPOINT_FLAG).is_empty());
    }
}
