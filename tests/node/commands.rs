//! The operator's commands, beside a running proxy.

use k8s_cri::v1::RemovePodSandboxRequest;
use serde_json::{Value, json};

use crate::drills::empty_dirs::nest_busy_disk;
use crate::drills::held::{busy_block_volume, finalizer};
use crate::drills::volumes::{busy_secret, files_under_mountpoint};
use crate::support::cli::{self, await_finding};
use crate::support::pod::Pod;
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::{eventually, until};
use crate::support::{cri, node};

/// Repeats a command until the list of that name has the pod's entry.
#[track_caller]
fn await_entry(arguments: &str, list: &str, is_it: impl Fn(&Value) -> bool) -> Value {
    eventually(|| {
        let report = cli::json(arguments);
        let entry = report[list]
            .as_array()
            .unwrap()
            .iter()
            .find(|entry| is_it(entry))
            .cloned();
        entry.ok_or_else(|| format!("`{arguments}` lacks the entry: {report}"))
    })
}

fn on_a_terminal(arguments: &str) -> String {
    sh(&format!(
        "env -u NO_COLOR -u CI TERM=xterm script -qc 'cri-janitor {arguments}' /dev/null"
    ))
}

pub fn explain_tells_the_stage_the_holder_and_whether_to_force(name: &str) {
    let mut pod = busy_block_volume(name);
    let running = cli::json(&format!("explain {name}"));
    assert_eq!(
        (&running["stage"], &running["forceDelete"]["safe"]),
        (&json!("not-terminating"), &json!(false))
    );
    assert_eq!(cli::run(&format!("explain {name}")).code, 0);

    pod.delete();
    await_finding(
        &format!("explain {name}"),
        "busy-mount",
        "Stop that process",
    );
    for spelling in [name.into(), format!("default/{name}"), pod.uid.clone()] {
        let report = cli::json(&format!("explain {spelling}"));
        assert_eq!(
            (&report["format"], &report["uid"], &report["proxyMode"]),
            (&json!(1), &json!(pod.uid), &json!("repair"))
        );
        assert_eq!(
            (&report["stage"], &report["forceDelete"]["safe"]),
            (&json!("unmounting-volumes"), &json!(false))
        );
        let volume = report["mounts"]
            .as_array()
            .unwrap()
            .iter()
            .find(|mount| mount["path"] == json!(pod.volume));
        assert_eq!(
            volume.expect("the volume is in the tree")["holders"][0]["pid"],
            pod.holders[0].0
        );
    }
    let piped = cli::run(&format!("explain {name}"));
    assert!(
        piped.code == 3 && piped.stdout.contains("NOT SAFE") && !piped.stdout.contains('\x1b'),
        "{piped:?}"
    );
    assert!(
        on_a_terminal(&format!("explain {name}")).contains("\x1b["),
        "no colour on a terminal"
    );
    pod.lift_fault();
    pod.await_gone();
}

pub fn status_lists_a_stuck_pod_on_its_node_and_for_the_cluster(name: &str) {
    let mut pod = finalizer(name);
    pod.delete();
    // The kubelet's own last delete moves the pod's deadline, which is all that a workstation has to go by.
    until("the kubelet is done", || {
        pod.object().unwrap()["metadata"]["deletionGracePeriodSeconds"] == 0
    });
    let is_named = |entry: &Value| entry["uid"] == pod.uid && entry["cause"] == "finalizer";
    await_entry("status", "pods", |entry| {
        is_named(entry) && entry["stuck"] == true
    });
    // A workstation has no runtime and no kubelet.
    let from_afar = "status --all-nodes --runtime-endpoint /missing --kubelet-root /missing";
    let has_the_janitors_diagnosis = |entry: &Value| entry["stage"] == "removing-from-api";
    assert_eq!(
        await_entry(from_afar, "pods", |entry| is_named(entry)
            && has_the_janitors_diagnosis(entry))["node"],
        "node"
    );
    for arguments in ["status", from_afar] {
        let run = cli::run(arguments);
        assert!(
            run.code == 3 && run.stdout.contains(&format!("default/{name}")),
            "{run:?}"
        );
    }
    assert_eq!(
        cli::json(&format!("explain {name}"))["forceDelete"]["safe"],
        true
    );
    pod.lift_fault();
    pod.await_gone();
}

fn await_item(pod: &Pod, kind: &str) -> String {
    let item = await_entry("quarantine list", "items", |item| {
        item["pod"]["uid"] == pod.uid && item["kind"] == kind
    });
    assert!(
        item["origin"]
            .as_str()
            .unwrap()
            .starts_with(pod.volume.to_str().unwrap()),
        "{item}"
    );
    item["id"].as_str().unwrap().into()
}

#[track_caller]
fn assert_fails(arguments: &str, code: i32, cause: &str) {
    let run = cli::run(arguments);
    assert!(
        run.code == code && run.stderr.contains(cause),
        "{arguments}: {run:?}"
    );
}

pub fn quarantined_files_are_listed_and_restored(name: &str) {
    let pod = files_under_mountpoint(name);
    pod.delete();
    pod.await_gone();
    let id = await_item(&pod, "quarantined");
    let disk = pod.disk.display();
    assert_fails(&format!("quarantine restore {id}"), 1, "its pod is gone");
    assert_fails(
        &format!("quarantine restore {id} --to {disk}/sub"),
        1,
        "nothing is overwritten",
    );
    pod.await_event(&["Repaired"], &[&id]);
    // /run is another filesystem. One that takes no file must leave the item where it is.
    pod.sh("mkdir /run/$NAME-full; mount -t tmpfs -o nr_inodes=2 tmpfs /run/$NAME-full");
    assert_fails(
        &format!("quarantine restore {id} --to /run/{name}-full/rescued"),
        1,
        "the item stays",
    );
    assert_eq!(
        cli::run(&format!("quarantine restore {id} --to /run/{name}")).code,
        0
    );
    assert_eq!(
        pod.sh("cat /run/$NAME/sub/file $DISK/sub/precious"),
        format!("only-copy-{}\nprecious", pod.uid)
    );
    assert!(!cli::run("quarantine list").stdout.contains(&id));
    let log = cli::json(&format!("log --pod {name}"));
    let of_the_item = log["actions"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|action| action["item"] == id);
    let story: Vec<_> = of_the_item
        .map(|action| format!("{} {}", action["by"], action["outcome"]).replace('"', ""))
        .collect();
    assert_eq!(
        story,
        [
            "proxy done",
            "command failed",
            "command failed",
            "command done"
        ]
    );
}

pub fn an_item_is_dropped_but_never_through_a_mount(name: &str) {
    let files = files_under_mountpoint(name);
    let disk = nest_busy_disk(Spec::empty_dir(&format!("{name}-disk")).start());
    [&files, &disk].into_iter().for_each(Pod::delete);
    until("the pods are deleted", || {
        files.object().is_none() && disk.object().is_none()
    });
    assert_fails(
        &format!("quarantine drop {}", await_item(&disk, "parked")),
        1,
        "something is mounted in it",
    );
    disk.assert_unharmed();
    let id = await_item(&files, "quarantined");
    assert_eq!(cli::json(&format!("quarantine drop {id}"))["id"], id);
    assert_fails(&format!("quarantine drop {id}"), 1, "there is no item");
    until("its files are deleted", || {
        !files.succeeds(
            "cd /var/lib/kubelet; grep -rqs only-copy-$POD cri-janitor/quarantine pods/dropped*",
        )
    });
}

pub fn the_log_and_explain_tell_of_a_freed_pod(name: &str) {
    let pod = busy_secret(name);
    pod.delete();
    pod.await_gone();
    let sandbox = RemovePodSandboxRequest {
        pod_sandbox_id: pod.running().sandbox.clone(),
    };
    cri::call(cri::v1(node::runtime_socket()).remove_pod_sandbox(sandbox)).unwrap();
    let why = format!("held by PID {}", pod.holders[0]);
    for arguments in [
        format!("explain {name}"),
        format!("log --pod default/{name} --since 1h"),
    ] {
        let run = cli::run(&arguments);
        assert!(
            run.code == 0
                && [name, &why, "by the proxy", "Done: unmount"]
                    .iter()
                    .all(|it| run.stdout.contains(it)),
            "{run:?}"
        );
    }
    assert_eq!(cli::json(&format!("explain {name}"))["stage"], "gone");
    for period in ["--until 1h", "--since 2999-01-01T00:00Z"] {
        assert_eq!(
            cli::json(&format!("log --pod {name} {period}"))["actions"],
            json!([])
        );
    }
}

pub fn parked_volume_is_listed_and_restored(name: &str) {
    let pod = nest_busy_disk(Spec::empty_dir(name).start());
    pod.delete();
    until("the pod is deleted", || pod.object().is_none());
    let id = await_item(&pod, "parked");
    assert_fails(
        &format!("quarantine restore {id}"),
        1,
        "the kubelet would delete through its mounts",
    );
    let run = cli::run(&format!(
        "quarantine restore {id} --to {}/rescued",
        pod.disk.display()
    ));
    assert_eq!(run.code, 0, "{run:?}");
    assert_eq!(
        pod.sh("mountpoint -q $DISK/rescued/data && cat $DISK/rescued/data/sub/precious"),
        "precious"
    );
    pod.assert_unharmed();
}

pub fn a_pods_names_stay_text(name: &str) {
    let pod = Spec::memory(name).start();
    pod.sh(r#"odd=$VOLUME/$'\e[2J\nforged\xff'; mkdir "$odd"; mount -t tmpfs tmpfs "$odd""#);
    for arguments in [format!("explain {name}"), format!("explain {name} -o json")] {
        let output = cli::run(&arguments).stdout;
        assert!(
            output.contains("x0aforged") && !output.contains('\x1b'),
            "{output}"
        );
    }
    pod.delete();
    pod.await_gone();
    assert!(
        pod.await_event(&["Repaired"], &[""; 0])
            .message
            .contains(r"\x1b[2J\x0aforged\xff")
    );
    assert!(!crate::support::node::log("janitor").contains('\x1b'));
}

pub fn bad_input_is_named(name: &str) {
    let config = format!("/run/{name}.toml");
    for (text, cause) in [
        ("mode = 'force'\npatiense = '5s'", "line 2"),
        ("\n\npatience = 'soon'", "line 3"),
    ] {
        std::fs::write(&config, text).unwrap();
        assert_fails(&format!("sweep --config {config}"), 1, cause);
    }
    for command in ["status", "quarantine list", "log"] {
        let run = cli::run(&format!("{command} --config {config}"));
        assert!(
            run.code != 1 && !run.stdout.is_empty() && run.stderr.contains("line 3"),
            "{run:?}"
        );
    }
    for (arguments, cause) in [
        ("explain no-such-pod", "no pod"),
        ("log --since soon", "--since"),
    ] {
        assert!(
            cli::json(arguments)["error"]
                .as_str()
                .unwrap()
                .contains(cause)
        );
    }
    std::fs::write(&config, "\u{feff}# From Windows\r\nnode-name = 'node'\r\n").unwrap();
    assert_eq!(
        cli::json(&format!("status --config {config}"))["node"],
        "node"
    );
    assert_fails("explain no-such-pod", 1, "no pod \"no-such-pod\"");
    assert_fails(
        "status --runtime-endpoint /run/missing.sock",
        1,
        "/run/missing.sock",
    );
    assert_fails("sweep --patience soon", 2, "--patience");
    assert_fails("sweep --apply --mode observe", 1, "leave out --apply");
}

pub fn sweep_shows_its_progress_on_a_terminal_alone(_: &str) {
    assert!(on_a_terminal("sweep").contains("0/0 repairs"));
    assert!(!cli::run("sweep").stderr.contains("repairs"));
}

pub fn man_pages_and_completions_are_written(name: &str) {
    sh(&format!(
        "cri-janitor generate man /run/{name}; grep -q 'force delete' /run/{name}/cri-janitor-explain.1"
    ));
    let complete = "source <(cri-janitor generate completions bash); COMP_WORDS=(cri-janitor exp) COMP_CWORD=1
                    $(complete -p cri-janitor | grep -o '_cri[^ ]*') cri-janitor exp cri-janitor; echo $COMPREPLY";
    assert_eq!(sh(complete), "explain");
}
