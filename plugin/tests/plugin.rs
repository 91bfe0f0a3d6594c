//! Answers that a healthy cluster does not give, from a scripted kubectl. `tests/deploy` runs the plugin on a real one.

use std::process::Command;

use serde_json::json;

/// The exit code, and all that it printed.
fn run(kubectl: &str, arguments: &str) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    // A child writes it, or another test's child could hold it open for writing while it is run.
    let script = r#"printf '#!/bin/sh\n%s\n' "$1" >kubectl; chmod +x kubectl; shift; PATH=$PWD exec "$@" 2>&1"#;
    let mut shell = Command::new("sh");
    shell
        .args([
            "-c",
            script,
            "sh",
            kubectl,
            env!("CARGO_BIN_EXE_kubectl-janitor"),
        ])
        .args(arguments.split(' '));
    let done = shell.current_dir(&folder).output().unwrap();
    (
        done.status.code().unwrap(),
        String::from_utf8(done.stdout).unwrap(),
    )
}

#[test]
fn a_node_that_cannot_tell_is_not_counted_as_well_and_its_words_stay_text() {
    let node = |name, ready, kind, status| {
        let conditions = json!([{"type": "Ready", "status": ready}, {"type": kind, "status": status, "message": "x\u{1b}[2J"}]);
        json!({"metadata": {"name": name}, "status": {"conditions": conditions}})
    };
    let nodes = json!({"items": [
        node("well", "True", "TeardownStuck", "False"),
        node("stuck", "True", "TeardownStuck", "True"),
        node("down", "Unknown", "TeardownStuck", "False"),
        node("bare", "True", "Other", "False"),
    ]});
    let expected = "stuck: x [2J\ndown: not Ready, so nothing there can confirm a pod's end\n\
                    bare: cri-janitor does not report\n1 of 4 nodes have no stuck pod.\n";
    assert_eq!(
        run(&format!("printf %s '{nodes}'"), "status"),
        (3, expected.into())
    );
}

#[test]
fn each_failure_names_its_cause() {
    for (kubectl, arguments, words) in [
        (
            "echo '{\"items\": []}'",
            "log n1",
            "no agent runs on node \"n1\"",
        ),
        (
            "echo 'pods \"a\" not found' >&2; exit 1",
            "explain a",
            "name its node with --node: pods \"a\" not found",
        ),
        ("echo '{}'", "explain a", "the pod has no node"),
        ("echo '<html>'", "status", "not JSON"),
    ] {
        let (code, said) = run(kubectl, arguments);
        assert!(
            code == 1 && said.contains(words),
            "{arguments}: {code} {said}"
        );
    }
}
