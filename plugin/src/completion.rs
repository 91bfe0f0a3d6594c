//! Completion. kubectl asks a program named `kubectl_complete-janitor`, and reads a candidate from each line.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::Session;
use crate::arguments::{Cli, Global};
use cluster::chain::Kind;
use cluster::object::Object;
use cluster::terminal::print;

/// Cobra's directives, which end the list.
const NO_FILES: &str = ":4";
const FILES: &str = ":0";
const NO_FILES_NOR_SPACE: &str = ":6";
/// A shell waits for it.
const PATIENCE: Duration = Duration::from_secs(3);

pub fn called_by_kubectl() -> Option<Cli> {
    let mut arguments = std::env::args_os();
    let program = arguments.next()?;
    (Path::new(&program).file_stem()? == "kubectl_complete-janitor").then(|| {
        Cli::parse_from(
            [program, "__complete".into(), "--".into()]
                .into_iter()
                .chain(arguments),
        )
    })
}

pub fn print_script(shell: clap_complete::Shell) -> ExitCode {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kubectl-janitor", &mut script);
    print(&String::from_utf8_lossy(&script));
    ExitCode::SUCCESS
}

/// The last word is the one to complete.
pub async fn print_candidates(words: &[String]) -> ExitCode {
    let (word, before) = words
        .split_last()
        .map_or(("", words), |(last, before)| (last, before));
    let mut candidates = candidates(word, before).await;
    candidates.retain(|candidate| candidate.starts_with(word));
    let directive = match before.last() {
        Some(flag) if flag == "--kubeconfig" => FILES,
        _ if matches!(&candidates[..], [only] if only.ends_with('/')) => NO_FILES_NOR_SPACE,
        _ => NO_FILES,
    };
    candidates.push(directive.into());
    print(&candidates.join("\n"));
    ExitCode::SUCCESS
}

async fn candidates(word: &str, before: &[String]) -> Vec<String> {
    let mut root = Cli::command();
    root.build();
    let command = before
        .iter()
        .find_map(|word| root.find_subcommand(word))
        .unwrap_or(&root);
    let names = |flag: &clap::Arg| {
        let long = flag.get_long().map(|long| format!("--{long}"));
        long.into_iter()
            .chain(flag.get_short().map(|short| format!("-{short}")))
    };
    let mut flags = command.get_arguments();
    let open_flag = flags.find(|flag| {
        flag.get_action().takes_values() && names(flag).any(|name| Some(&name) == before.last())
    });
    if let Some(flag) = open_flag {
        return match flag.get_id().as_str() {
            "namespace" | "agent_namespace" => objects(Kind::Namespace, "", before).await,
            "node" => objects(Kind::Node, "", before).await,
            "context" => {
                let contexts = kube::config::Kubeconfig::read()
                    .unwrap_or_default()
                    .contexts;
                contexts.into_iter().map(|context| context.name).collect()
            }
            _ => flag
                .get_possible_values()
                .iter()
                .map(|value| value.get_name().into())
                .collect(),
        };
    }
    if word.starts_with('-') {
        return command.get_arguments().flat_map(names).collect();
    }
    let typed_kind = word
        .split_once('/')
        .and_then(|(kind, _)| Some((kind, Kind::named(kind)?)));
    match (command.get_name(), typed_kind) {
        ("explain", Some((prefix, kind))) => objects(kind, &format!("{prefix}/"), before).await,
        ("explain", None) => {
            let kinds = ["namespace/", "node/", "pv/", "pvc/"].map(String::from);
            objects(Kind::Pod, "", before)
                .await
                .into_iter()
                .chain(kinds)
                .collect()
        }
        ("free", _) => objects(Kind::Pod, "", before).await,
        ("status" | "log", _) => objects(Kind::Node, "", before).await,
        _ => command
            .get_subcommands()
            .filter(|it| !it.is_hide_set())
            .map(|it| it.get_name().into())
            .collect(),
    }
}

/// From the cluster and the namespace that the words so far name. A failure only leaves nothing to offer.
async fn objects(kind: Kind, prefix: &str, before: &[String]) -> Vec<String> {
    let list = async {
        let complete =
            before.len() - usize::from(before.last().is_some_and(|it| it.starts_with('-')));
        let command = Cli::command().ignore_errors(true).no_binary_name(true);
        let global =
            Global::from_arg_matches(&command.try_get_matches_from(&before[..complete]).ok()?)
                .ok()?;
        let Session { api, global, .. } = Session::connect(global).await.ok()?;
        let namespace = global
            .namespace
            .as_deref()
            .unwrap_or(api.default_namespace());
        api.list(&kind.query(Some(namespace))).await.ok()
    };
    let objects = tokio::time::timeout(PATIENCE, list).await.ok().flatten();
    objects
        .iter()
        .flatten()
        .map(|object| format!("{prefix}{}", object.name()))
        .collect()
}
