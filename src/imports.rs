//! Keeps imports one way, between the top modules and between the files of each folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Each may use only those before it. So the planner is pure, the rollout needs nothing of a node, and the proxy knows
/// nothing of the janitor.
const LAYERS: &str = "model faults apiserver rollout cri hooks timer kernel store kubelet config report proxy service \
                      observe parking gate act janitor host cli";

/// What the modules of `folder` say, by their names and without their tests.
fn modules(folder: &Path) -> BTreeMap<String, String> {
    let text = |path: &PathBuf| match path.is_dir() {
        true => modules(path).into_values().collect(),
        false => fs::read_to_string(path).unwrap().split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned(),
    };
    let named = entries(folder).into_iter().map(|path| (path.file_stem().unwrap().to_str().unwrap().to_owned(), path));
    named.filter(|(name, _)| name != "tests" && name != "imports").map(|(name, path)| (name, text(&path))).collect()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_dir() || path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The names that follow `prefix`, alone or in braces.
fn named_after<'a>(text: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let first_word = |text: &'a str| text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next();
    let items = |rest: &'a str| {
        rest.strip_prefix('{').map_or(vec![rest], |list| list.split(';').next().unwrap().split(',').collect())
    };
    text.split(prefix).skip(1).flat_map(items).filter_map(first_word).collect()
}

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

#[test]
fn a_module_uses_only_the_layers_below_it() {
    let layers: Vec<_> = LAYERS.split_whitespace().collect();
    for (name, text) in modules(&source()).iter().filter(|(name, _)| !matches!(name.as_str(), "lib" | "main")) {
        let place = layers.iter().position(|layer| layer == name).unwrap_or_else(|| panic!("{name} is not in LAYERS"));
        let above: Vec<_> =
            named_after(text, "crate::").into_iter().filter(|used| layers[place + 1..].contains(used)).collect();
        assert!(above.is_empty(), "{name} uses {above:?}");
    }
}

#[test]
fn no_files_of_a_folder_use_each_other_in_a_circle() {
    let mut folders = vec![source()];
    while let Some(folder) = folders.pop() {
        folders.extend(entries(&folder).into_iter().filter(|path| path.is_dir() && !path.ends_with("tests")));
        let files = modules(&folder);
        let mut uses: BTreeMap<_, _> =
            files.iter().map(|(name, text)| (name.as_str(), named_after(text, "super::"))).collect();
        // Within a subfolder, `super` is that subfolder.
        uses.retain(|name, _| !folder.join(name).is_dir());
        while let Some(leaf) = uses.keys().copied().find(|name| uses[name].iter().all(|used| !uses.contains_key(used)))
        {
            uses.remove(leaf);
        }
        assert!(uses.is_empty(), "a circle in {}, among {:?}", folder.display(), uses.keys());
    }
}
