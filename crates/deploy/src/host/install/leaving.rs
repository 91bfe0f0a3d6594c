//! Whether the kubelet can do without the proxy, now and after its next start. What cannot be read is a "no".

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::{Instant, sleep};

use super::endpoint::{KUBEADM_FILES, are_flags_of};
use super::unit;
use crate::host::systemctl;
use engine::kernel::list_folder;
use engine::kubelet::{
    ENDPOINT_FLAG, EndpointSource, Kubelet, drop_ins, endpoint_of, same_socket, socket_of,
};
use engine::store::files;
use engine::store::install::Edit;

/// Where an operator may have named the proxy by hand. k3s and RKE2 also read a folder beside their file.
const OTHER_FILES: [&str; 4] = [
    "/etc/default/kubelet",
    "/etc/sysconfig/kubelet",
    "/etc/rancher/k3s/config.yaml",
    "/etc/rancher/rke2/config.yaml",
];
const APPEARS_WITHIN: Duration = Duration::from_secs(15);

/// Fails unless `edits` and a restart take the kubelet off the proxy. Returns whether the one that runs may be on it.
pub fn check(edits: &[Edit], made: &[Edit], listen: &Path) -> Result<bool> {
    let unknown = "cannot tell whether the kubelet still needs the proxy, so nothing was changed";
    let kubelet = Kubelet::find().context(unknown)?;
    let mut place = mention(edits, kubelet.as_ref(), listen).context(unknown)?;
    let mut may_use_it = false;
    if let (None, Some(kubelet)) = (&place, &kubelet) {
        let (socket, source) = kubelet.endpoint().context(unknown)?;
        let uses_it = same_socket(&socket, listen);
        // It read its files when it started, and they may have said something else then.
        let is_a_real_flag = source == EndpointSource::Flag && kubelet.k3s_files.is_empty();
        may_use_it =
            uses_it || !is_a_real_flag && kubelet.is_older_than_its_files().context(unknown)?;
        if uses_it && is_a_real_flag && !is_own_flag(kubelet, edits, made) {
            place = Some("The running kubelet's command line".into());
        }
    }
    if let Some(place) = place {
        bail!(
            "{place} points the kubelet at the proxy. Nothing was changed.\n\
             Take {} out there, restart the kubelet, and run this again.",
            endpoint_of(listen)
        );
    }
    Ok(may_use_it)
}

/// The unit of the kubelet that runs, if one does. Fails if no restart would reach it.
pub fn running_unit() -> Result<Option<String>> {
    let Some(kubelet) = Kubelet::find()? else {
        return Ok(None);
    };
    unit::of(&kubelet)?.map(Some).with_context(|| {
        format!(
            "the kubelet (process {}) may still use the proxy, and kubelet.service does not run it. Nothing was changed.\n\
             Point it at the runtime, restart it, and run this again.",
            kubelet.pid
        )
    })
}

/// Checks the kubelet that a restart has brought. Returns false if none came.
pub async fn confirm(listen: &Path) -> Result<bool> {
    let deadline = Instant::now() + APPEARS_WITHIN;
    while Instant::now() < deadline {
        // One that has no runtime exits at once, and its files then read as missing.
        if let Some(kubelet) = Kubelet::find()?.filter(|kubelet| kubelet.args.len() > 1) {
            let (socket, source) = kubelet.endpoint()?;
            ensure!(
                !same_socket(&socket, listen),
                "after its restart {source} still points the kubelet at the proxy"
            );
            if kubelet.age().is_some() {
                return Ok(true);
            }
        }
        sleep(Duration::from_millis(10)).await;
    }
    Ok(false)
}

/// An earlier run may have been cut short between its edits and the restart, so what was once written counts too.
fn is_own_flag(kubelet: &Kubelet, edits: &[Edit], made: &[Edit]) -> bool {
    // RKE2 passes its own endpoint as well, and only the last one counts.
    let last = kubelet
        .flag(ENDPOINT_FLAG)
        .map(|value| format!("{ENDPOINT_FLAG}={value}"));
    let is_added = |edit: &Edit| {
        edit.before.is_empty() && last.as_ref().is_some_and(|flag| edit.after.contains(flag))
    };
    made.iter().any(is_added)
        || are_flags_of(kubelet, edits.iter().map(|edit| &*edit.before))
        || are_flags_of(kubelet, made.iter().map(|edit| &*edit.after))
}

/// The first place that a starting kubelet takes settings from, and that names the proxy even after `edits`.
pub fn mention(edits: &[Edit], kubelet: Option<&Kubelet>, listen: &Path) -> Result<Option<String>> {
    let mut places = Vec::new();
    let mut paths: Vec<PathBuf> = OTHER_FILES
        .into_iter()
        .chain(KUBEADM_FILES)
        .map(Into::into)
        .collect();
    for file in OTHER_FILES {
        paths.extend(list_folder(format!("{file}.d"))?);
    }
    for unit in engine::kubelet::UNITS
        .map(String::from)
        .into_iter()
        .chain(kubelet.map(unit::of).transpose()?.flatten())
    {
        // What is on the disk, and what systemd has loaded. An edit of the unit replaces both.
        let on_disk = if systemctl::is_known(&unit)? {
            systemctl::run(&["cat", &unit])?
        } else {
            String::new()
        };
        let apply = |text: String, edit: &Edit| match text
            .contains(&format!("# {}\n", edit.path.display()))
        {
            true => text.replace(edit.before.trim(), edit.after.trim()),
            false => text,
        };
        let edited = edits.iter().fold(on_disk.clone(), apply);
        let is_edited = edited != on_disk;
        places.push((unit.clone(), edited));
        if !is_edited {
            let loaded = systemctl::run(&[
                "show",
                "--property=ExecStart,Environment,EnvironmentFiles",
                &unit,
            ])?;
            places.push((unit, loaded));
        }
    }
    places.push((
        "systemd's own environment".into(),
        systemctl::run(&["show-environment"])?,
    ));
    if let Some(kubelet) = kubelet {
        paths.extend(files_named_in(&kubelet.args.join(" "))?);
    }
    for (_, text) in &places {
        paths.extend(files_named_in(text)?);
    }

    let mut seen = BTreeSet::new();
    while let Some(path) = paths.pop() {
        let Some(bytes) = seen
            .insert(path.clone())
            .then(|| files::read(&path))
            .transpose()?
            .flatten()
        else {
            continue;
        };
        let edit = edits
            .iter()
            .find(|edit| path.canonicalize().is_ok_and(|path| path == edit.path));
        let text = edit.map_or_else(
            || String::from_utf8_lossy(&bytes).into_owned(),
            |edit| edit.after.clone(),
        );
        paths.extend(files_named_in(&text)?);
        places.push((path.display().to_string(), text));
    }
    let is_proxy = |word: &str| word.contains('/') && same_socket(&socket_of(word), listen);
    Ok(places
        .into_iter()
        .find(|(_, text)| words(text).into_iter().any(is_proxy))
        .map(|(place, _)| place))
}

/// The environment files, config files and drop-ins that a unit or some flags lead to.
fn files_named_in(text: &str) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for pair in words(text).windows(2) {
        let path = Path::new(pair[1].trim_start_matches('-'));
        match pair[0].replace('_', "-").as_str() {
            _ if !path.is_absolute() => {}
            "--config-dir" => paths.extend(drop_ins(path)?),
            "EnvironmentFile" | "EnvironmentFiles" if pair[1].contains(['*', '?']) => {
                paths.extend(matches(path)?)
            }
            "EnvironmentFile" | "EnvironmentFiles" | "--config" => paths.push(path.into()),
            _ => {}
        }
    }
    Ok(paths)
}

/// At least the files that a pattern in the last part of the path stands for.
fn matches(pattern: &Path) -> Result<Vec<PathBuf>> {
    let folder = pattern.parent().unwrap_or(pattern);
    let text = pattern.to_string_lossy();
    ensure!(
        !folder.to_string_lossy().contains(['*', '?']),
        "cannot list the files {text}"
    );
    let start = text.split(['*', '?']).next();
    let end = text.rsplit(['*', '?']).next();
    let fits = |path: &str| {
        path.starts_with(start.unwrap_or_default()) && path.ends_with(end.unwrap_or_default())
    };
    Ok(list_folder(folder)?
        .into_iter()
        .filter(|path| fits(&path.to_string_lossy()))
        .collect())
}

/// Without comments, whether the text is a unit, a list of variables, YAML or JSON.
fn words(text: &str) -> Vec<&str> {
    let lines = text
        .lines()
        .filter(|line| !line.trim_start().starts_with(['#', ';']));
    (lines.filter_map(|line| line.split(" #").next()))
        .flat_map(|line| {
            line.split(|each: char| each.is_whitespace() || "=\"',[]{}\\".contains(each))
        })
        .filter(|word| !word.is_empty())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_leads_to_its_files() {
        let folder = tempfile::tempdir().unwrap();
        let [env, conf, other] = ["a.env", "b.conf", "c.off"].map(|name| folder.path().join(name));
        [&env, &conf, &other]
            .iter()
            .for_each(|path| std::fs::write(path, "").unwrap());
        let unit = format!(
            "# EnvironmentFile=/no\nEnvironmentFile=-{0}/*.env\nEnvironmentFiles=/one (ignore_errors=no)\n\
             ExecStart=kubelet --config /two \\\n  \"--config_dir={0}\"",
            folder.path().display()
        );
        assert_eq!(
            files_named_in(&unit).unwrap(),
            [env, "/one".into(), "/two".into(), conf]
        );
    }
}
