//! Edits the runtime endpoint in kubeadm's files, and no other byte of them.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{ENDPOINT_FLAG, ENDPOINT_KEY, Kubelet, Source, endpoint_in, endpoint_of, same_socket, socket_of};
use crate::deploy::{files, systemctl};

const FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
const CONFIG: &str = "/var/lib/kubelet/config.yaml";
/// `kubeadm upgrade` copies the endpoint from here to the config file.
const INSTANCE_CONFIG: &str = "/var/lib/kubelet/instance-config.yaml";
const KUBEADM_FILES: [(&str, &str); 3] =
    [(FLAGS, ENDPOINT_FLAG), (CONFIG, ENDPOINT_KEY), (INSTANCE_CONFIG, ENDPOINT_KEY)];
/// Where an operator may have named the proxy by hand.
const OTHER_FILES: [&str; 4] =
    ["/etc/default/kubelet", "/etc/sysconfig/kubelet", "/etc/rancher/k3s/config.yaml", "/etc/rancher/rke2/config.yaml"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub path: PathBuf,
    pub before: String,
    pub after: String,
}

/// The edits that point the kubelet at `listen`; none if it is there. Fails if kubeadm's files do not decide that.
pub fn to_proxy(kubelet: Option<&Kubelet>, listen: &Path) -> Result<Vec<Edit>> {
    let endpoint = endpoint_of(listen);
    let kubelet = match kubelet {
        Some(kubelet) if same_socket(&kubelet.endpoint()?.0, listen) => return Ok(Vec::new()),
        Some(kubelet) => kubelet,
        // It exits while a broken proxy is in its path, and a new version must be able to mend that.
        None if !to_runtime(&[], listen, Path::new("/")).is_ok_and(|edits| edits.is_empty()) => return Ok(Vec::new()),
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
    if systemctl::run(&["show", "--property=MainPID", systemctl::KUBELET])? != format!("MainPID={}", kubelet.pid) {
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
    if let Some(place) = foreign_mention(listen) {
        bail!(
            "{place} points the kubelet at the proxy. Nothing was changed.\n\
             Take {} out there, restart the kubelet, and run this again.",
            endpoint_of(listen)
        );
    }
    edit_files(|path, text, key| match made.iter().find(|edit| edit.path == path && edit.after == text) {
        Some(edit) => Some(edit.before.clone()),
        None => Some(replace(text, key, is_proxy, &endpoint_of(runtime_socket))),
    })
}

/// A place other than kubeadm's files that names the proxy. The kubelet may be down, so files count too.
fn foreign_mention(listen: &Path) -> Option<String> {
    let names_proxy = |text: &str| {
        let flags = values(text, ENDPOINT_FLAG.trim_start_matches('-'));
        flags.into_iter().any(|value| same_socket(&socket_of(&text[value]), listen))
    };
    let file_names_proxy = |file: &str| std::fs::read_to_string(file).is_ok_and(|text| names_proxy(&text));
    if let Some(file) = OTHER_FILES.into_iter().find(|file| file_names_proxy(file)) {
        return Some(file.into());
    }
    if systemctl::run(&["cat", systemctl::KUBELET]).is_ok_and(|unit| names_proxy(&unit)) {
        return Some(systemctl::KUBELET.into());
    }
    match Kubelet::find()?.endpoint().ok().filter(|(socket, _)| same_socket(socket, listen))?.1 {
        Source::File(file) if file != Path::new(CONFIG) => Some(file.display().to_string()),
        Source::Flag if !Path::new(FLAGS).exists() => Some("its command line".into()),
        _ => None,
    }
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
fn values(text: &str, key: &str) -> Vec<Range<usize>> {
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
