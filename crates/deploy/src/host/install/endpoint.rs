//! Edits the runtime endpoint in the files that give it to the kubelet, and no other byte of them.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::unit;
use engine::kubelet::{
    ENDPOINT_FLAG, ENDPOINT_KEY, EndpointSource, Kubelet, endpoint_in, endpoint_of, same_socket,
    socket_of,
};
use engine::store::files;
use engine::store::install::Edit;

const FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
const CONFIG: &str = "/var/lib/kubelet/config.yaml";
/// `kubeadm upgrade` copies the endpoint from here to the config file.
const INSTANCE_CONFIG: &str = "/var/lib/kubelet/instance-config.yaml";
pub(super) const KUBEADM_FILES: [&str; 3] = [FLAGS, CONFIG, INSTANCE_CONFIG];

/// The edits that point the kubelet at `listen`; none if it is there. Fails if no file decides that.
pub fn to_proxy(kubelet: Option<&Kubelet>, unit: Option<&str>, listen: &Path) -> Result<Vec<Edit>> {
    let endpoint = endpoint_of(listen);
    let refuse = |reason| refusal(reason, &endpoint);
    let kubelet = kubelet.with_context(|| refuse("no kubelet is running"))?;
    let (socket, source) = kubelet.endpoint()?;
    if same_socket(&socket, listen) {
        return Ok(Vec::new());
    }
    let unit = unit.with_context(|| refuse("no systemd service runs this kubelet"))?;
    // Up to 1.23 the kubelet ignores the endpoint unless it is told that the runtime is remote.
    if kubelet.flag("--network-plugin").is_some()
        && kubelet.flag("--container-runtime") != Some("remote")
    {
        bail!(refuse("this kubelet uses its built-in dockershim"));
    }
    if let Some(distribution) = ["k3s", "rke2"]
        .into_iter()
        .find(|name| unit.starts_with(name))
    {
        // Their own option for the endpoint would turn the bundled containerd off.
        let usual = || format!("/etc/rancher/{distribution}/config.yaml.d").into();
        let path = kubelet
            .k3s_files
            .last()
            .cloned()
            .unwrap_or_else(usual)
            .join("zz-cri-janitor.yaml");
        let after = format!("kubelet-arg+:\n  - \"{ENDPOINT_FLAG}={endpoint}\"\n");
        return Ok(vec![Edit {
            before: files::read_text(&path)?.unwrap_or_default(),
            path,
            after,
        }]);
    }

    let mut paths = [unit::files(unit)?, kubelet.config_files()?].concat();
    paths.extend(
        paths
            .contains(&CONFIG.into())
            .then(|| INSTANCE_CONFIG.into()),
    );
    let edits = match source {
        EndpointSource::Default => add_endpoint(kubelet, &paths, &endpoint)?,
        _ => edit_files(&paths, |_, text| replace_all(text, |_| true, &endpoint))?,
    };
    ensure!(
        are_flags_of(kubelet, edits.iter().map(|edit| &*edit.before)),
        refuse("no file of its unit has the flag that it runs with")
    );
    ensure!(
        !edits.is_empty(),
        refuse("it has no config file in which to name one")
    );
    Ok(edits)
}

/// For a kubelet that runs on its default.
fn add_endpoint(kubelet: &Kubelet, paths: &[PathBuf], endpoint: &str) -> Result<Vec<Edit>> {
    if paths.contains(&FLAGS.into()) {
        let start = "KUBELET_KUBEADM_ARGS=\"";
        return edit_files(&[FLAGS.into()], |_, text| {
            text.replacen(start, &format!("{start}{ENDPOINT_FLAG}={endpoint} "), 1)
        });
    }
    let config = Vec::from_iter(kubelet.flag("--config").map(PathBuf::from));
    edit_files(&config, |_, text| {
        match text.trim_start().starts_with('{') {
            true => text.replacen('{', &format!("{{\"{ENDPOINT_KEY}\": \"{endpoint}\","), 1),
            false => format!("{}\n{ENDPOINT_KEY}: {endpoint}\n", text.trim_end()),
        }
    })
}

/// Whether each endpoint on the kubelet's command line stands in one of the texts. A wrapper script can add another.
pub(super) fn are_flags_of<'a>(kubelet: &Kubelet, texts: impl Iterator<Item = &'a str>) -> bool {
    let mut written: Vec<_> = texts
        .flat_map(|text| values(text, ENDPOINT_FLAG).into_iter().map(|at| &text[at]))
        .collect();
    let take = |value| {
        written
            .iter()
            .position(|each| *each == value)
            .map(|at| written.remove(at))
    };
    kubelet
        .flag_values(ENDPOINT_FLAG)
        .into_iter()
        .map(take)
        .all(|taken| taken.is_some())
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
    let paths: Vec<_> = made
        .iter()
        .map(|edit| edit.path.clone())
        .chain(KUBEADM_FILES.map(Into::into))
        .collect();
    edit_files(&paths, |path, text| {
        match made
            .iter()
            .find(|edit| edit.path == path && edit.after == text)
        {
            Some(edit) => edit.before.clone(),
            None => replace_all(text, is_proxy, &endpoint_of(runtime_socket)),
        }
    })
}

fn edit_files(paths: &[PathBuf], edit: impl Fn(&Path, &str) -> String) -> Result<Vec<Edit>> {
    let mut edits = Vec::<Edit>::new();
    for name in paths {
        let Some(before) = files::read_text(name)? else {
            continue;
        };
        // A link stays a link.
        let path = name.canonicalize()?;
        let after = edit(&path, &before);
        if after == before || edits.iter().any(|edit| edit.path == path) {
            continue;
        }
        if !values(&after, ENDPOINT_KEY).is_empty() {
            endpoint_in(&after)
                .with_context(|| format!("{} would not parse after the edit", name.display()))?;
        }
        edits.push(Edit {
            path,
            before,
            after,
        });
    }
    Ok(edits)
}

fn replace_all(text: &str, chosen: impl Fn(&str) -> bool, new: &str) -> String {
    replace(
        &replace(text, ENDPOINT_FLAG, &chosen, new),
        ENDPOINT_KEY,
        &chosen,
        new,
    )
}

fn replace(text: &str, key: &str, chosen: impl Fn(&str) -> bool, new: &str) -> String {
    let mut edited = text.to_owned();
    for value in values(text, key)
        .into_iter()
        .rev()
        .filter(|value| chosen(&text[value.clone()]))
    {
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
        let is_end = |character: char| {
            character.is_whitespace() || is_quote(character) || ",}]".contains(character)
        };
        let start = text.len() - value.len();
        Some(start..start + value.find(is_end).unwrap_or(value.len()))
            .filter(|value| !value.is_empty())
    };
    text.match_indices(key).filter_map(value_after).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_value_changes_in_each_syntax() {
        for (key, text) in [
            (
                ENDPOINT_FLAG,
                "KUBELET_KUBEADM_ARGS=\"--v=2 --container-runtime-endpoint=@\"\n",
            ),
            (
                ENDPOINT_FLAG,
                "A='--container-runtime-endpoint @ --v=2'\n# A=--container-runtime-endpoint=/old\n",
            ),
            (
                ENDPOINT_KEY,
                "a: b\r\ncontainerRuntimeEndpoint: @ # was containerRuntimeEndpoint: x\r\nc: d\r\n",
            ),
            (ENDPOINT_KEY, "containerRuntimeEndpoint: \"@\""),
            (
                ENDPOINT_KEY,
                r#"{"é":1,"containerRuntimeEndpoint":"@","containerRuntimeEndpointX":"y"}"#,
            ),
        ] {
            let edited = replace(
                &text.replace('@', "unix:///run/a.sock"),
                key,
                |_| true,
                "unix:///b",
            );
            assert_eq!(edited, text.replace('@', "unix:///b"));
        }
    }

    #[test]
    fn a_config_file_with_no_endpoint_gets_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let kubelet = Kubelet::with_args([format!("--config={}", file.path().display())]);
        for text in [
            "maxPods: 5",
            "maxPods: 5\r\n# end\r\n",
            "\n{\"maxPods\": 5}",
        ] {
            std::fs::write(&file, text).unwrap();
            let edits = add_endpoint(&kubelet, &[], "unix:///b").unwrap();
            assert_eq!(
                endpoint_in(&edits[0].after).unwrap().as_deref(),
                Some("unix:///b"),
                "{text}"
            );
        }
    }

    #[test]
    fn an_empty_value_does_not_swallow_what_follows() {
        assert!(values("containerRuntimeEndpoint: \"\"\nkind: x", ENDPOINT_KEY).is_empty());
        assert!(values("containerRuntimeEndpoint:\nkind: x", ENDPOINT_KEY).is_empty());
        assert!(values("--container-runtime-endpoint= --v=2", ENDPOINT_FLAG).is_empty());
    }
}
