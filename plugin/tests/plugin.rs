//! Answers that a healthy cluster does not give, from a scripted API server. `tests/node/laptop` uses a real one.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

const POD: &str = "/api/v1/namespaces/default/pods/p";
const NODE: &str = "/api/v1/nodes/n";

enum Answer {
    Object(Value),
    Raw(u16, &'static str),
    Silence,
}

/// The server's clock. It is years behind this machine's, which must not matter.
fn minutes_ago(minutes: i64) -> Timestamp {
    "2020-06-01T12:00:00Z".parse::<Timestamp>().unwrap() - SignedDuration::from_mins(minutes)
}

fn list(items: Value) -> Answer {
    Answer::Object(json!({"metadata": {}, "items": items}))
}

/// Returns the exit code, and all that the plugin printed. Any other path is an empty list.
fn run(arguments: &str, answers: Vec<(&'static str, Answer)>) -> (i32, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut unanswered = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let path = head.first().and_then(|line| line.split([' ', '?']).nth(1));
            let (code, body) = match answers.iter().find(|(known, _)| Some(*known) == path) {
                Some((_, Answer::Object(object))) => (200, object.to_string()),
                Some((_, Answer::Raw(code, body))) => (*code, body.to_string()),
                Some((_, Answer::Silence)) => {
                    unanswered.push(stream);
                    continue;
                }
                None => (200, json!({"metadata": {}, "items": null}).to_string()),
            };
            let date = "Mon, 01 Jun 2020 12:00:00 GMT";
            let _ = write!(stream, "HTTP/1.0 {code} -\r\nDate: {date}\r\n\r\n{body}");
        }
    });
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let config = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
    });
    std::fs::write(&kubeconfig, config.to_string()).unwrap();
    let mut plugin = Command::new(env!("CARGO_BIN_EXE_kubectl-janitor"));
    // Its kubectl only prints what it is asked.
    let programs = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/bin/echo", programs.path().join("kubectl")).unwrap();
    plugin.env("PATH", programs.path());
    let done = plugin
        .args(arguments.split(' '))
        .env("KUBECONFIG", kubeconfig.path())
        .output()
        .unwrap();
    (
        done.status.code().unwrap(),
        String::from_utf8([done.stdout, done.stderr].concat()).unwrap(),
    )
}

fn node(ready: &str, janitor: &str, heartbeat: Timestamp) -> Value {
    json!({"metadata": {"name": "n"}, "status": {"conditions": [
        {"type": "Ready", "status": ready, "lastTransitionTime": minutes_ago(1), "message": "PLEG is not healthy"},
        {"type": "TeardownStuck", "status": janitor, "lastHeartbeatTime": heartbeat, "message": "x\u{1b}[2J"},
    ]}})
}

fn diagnosed_pod(time: Timestamp, command: &str) -> Value {
    let diagnosis = json!({
        "time": time, "expires": time + SignedDuration::from_mins(6), "stage": "unmounting-volumes",
        "findings": [{"cause": "of-a-later-release", "detail": "a\u{1b}[2J\u{202e}b", "advice": "Stop it", "command": command}],
        "forceDeleteIsSafe": true, "forceDeleteReason": "nothing is left",
    });
    json!({
        "metadata": {"name": "p", "namespace": "default", "uid": "u", "deletionTimestamp": minutes_ago(30)},
        "spec": {"nodeName": "n"},
        "status": {"conditions": [{"type": "cri-janitor/TeardownStuck", "status": "True", "message": diagnosis.to_string()}]},
    })
}

fn explain(pod: Value, node: Answer) -> String {
    let (code, said) = run("explain p", vec![(POD, Answer::Object(pod)), (NODE, node)]);
    assert!(
        code == 3 && !said.contains(['\u{1b}', '\u{202e}']),
        "{code} {said}"
    );
    said
}

#[test]
fn only_a_current_diagnosis_calls_a_force_delete_safe_or_names_a_process_to_kill() {
    let with = |ready| Answer::Object(node(ready, "True", minutes_ago(2)));
    let current = explain(diagnosed_pod(minutes_ago(2), "kill 7"), with("True"));
    for words in [
        "2m ago\n",
        "  safe: nothing is left",
        "kubectl delete --raw",
        "kill 7",
        "of-a-later-release",
    ] {
        assert!(current.contains(words), "{words}: {current}");
    }
    for (time, node) in [
        (minutes_ago(7), with("True")),
        (minutes_ago(-7), with("True")),
        (minutes_ago(2), with("Unknown")),
        (minutes_ago(2), Answer::Raw(404, "")),
    ] {
        let said = explain(diagnosed_pod(time, "kill 7"), node);
        assert!(
            said.contains("STALE") && said.contains("NOT SAFE"),
            "{said}"
        );
        assert!(
            !said.contains("kill 7") && !said.contains("kubectl delete"),
            "{said}"
        );
    }
}

#[test]
fn a_published_command_that_a_shell_would_read_is_left_out() {
    let node = Answer::Object(node("True", "True", minutes_ago(2)));
    let said = explain(diagnosed_pod(minutes_ago(2), "kill $(id -u)"), node);
    assert!(
        said.contains("Next: Stop it.\n") && !said.contains("kill"),
        "{said}"
    );
}

#[test]
fn the_taint_is_advised_only_for_a_node_from_which_nothing_is_heard() {
    for (ready, heartbeat, words, advises_the_taint) in [
        ("Unknown", 2, "has not reported for 60s", true),
        ("Unknown", 0, "so the machine is on", false),
        ("False", 2, "PLEG is not healthy", false),
    ] {
        let nodes = list(json!([node(ready, "False", minutes_ago(heartbeat))]));
        let (code, said) = run("status", vec![("/api/v1/nodes", nodes)]);
        assert!(code == 3 && said.contains(words), "{code} {said}");
        assert_eq!(said.contains("out-of-service"), advises_the_taint, "{said}");
    }
}

#[test]
fn status_exits_with_0_only_if_all_is_known() {
    let nodes = |janitor, heartbeat| {
        (
            "/api/v1/nodes",
            list(json!([node("True", janitor, minutes_ago(heartbeat))])),
        )
    };
    assert_eq!(run("status", vec![nodes("False", 4)]).0, 0);
    let mut garbled = node("True", "False", minutes_ago(0));
    garbled["metadata"]["annotations"] = json!({"cri-janitor/diagnoses": "{"});
    for (answer, words) in [
        (nodes("False", 20), "has not reported for 20m"),
        (nodes("Unknown", 0), "cannot tell what is stuck: x [2J"),
        (nodes("True", 0), "reports what the API does not show"),
        (
            ("/api/v1/nodes", list(json!([garbled]))),
            "report cannot be read",
        ),
        (
            (
                "/api/v1/nodes",
                Answer::Raw(403, r#"{"message": "forbidden"}"#),
            ),
            "cannot list nodes: forbidden",
        ),
        (
            ("/api/v1/namespaces", Answer::Raw(200, "{}")),
            "cannot list namespaces",
        ),
    ] {
        let (code, said) = run("status", vec![answer]);
        assert!(
            code == 3 && said.contains(words) && !said.contains("No pod is stuck"),
            "{code} {said}"
        );
    }
}

#[test]
fn odd_pods_hide_no_stuck_pod() {
    let deleted = |name, at| json!({"uid": name, "namespace": "default", "name": name, "deletionTimestamp": at});
    let mut stuck =
        json!({"metadata": deleted("p", "2001-01-01T00:00:00Z"), "spec": {"priority": "odd"}});
    stuck["metadata"]["managedFields"] = (0..200).fold(json!(1), |inner, _| json!([inner]));
    let endless = json!({"metadata": deleted("endless", "33715-01-01T00:00:00Z")});
    let answers = vec![
        ("/api/v1/pods", list(json!([endless, stuck]))),
        (
            "/api/v1/namespaces/default/pods/endless",
            Answer::Object(endless),
        ),
        (POD, Answer::Object(stuck)),
    ];
    let (code, said) = run("status", answers);
    assert!(
        code == 3 && said.contains("1 pod is stuck") && said.contains("never-scheduled"),
        "{said}"
    );
}

#[test]
fn a_namespace_that_fails_only_on_its_pod_has_that_pods_cause() {
    let on_pods = "unexpected items still remain in namespace: default for gvr: /v1, Resource=pods";
    for (failure, is_a_cause) in [
        (format!("1 remaining: {on_pods}"), false),
        (format!("2 remaining: denied, {on_pods}"), true),
    ] {
        let message = format!("Failed to delete all resource types, {failure}");
        let namespace = json!({
            "metadata": {"name": "default", "deletionTimestamp": minutes_ago(30)},
            "spec": {"finalizers": ["kubernetes"]},
            "status": {"conditions": [{"type": "NamespaceDeletionContentFailure", "status": "True", "message": message}]},
        });
        let answers = vec![
            ("/api/v1/namespaces/default", Answer::Object(namespace)),
            (
                "/api/v1/namespaces/default/pods",
                list(json!([diagnosed_pod(minutes_ago(1), "kill 7")])),
            ),
            (NODE, Answer::Object(node("True", "True", minutes_ago(1)))),
        ];
        let (_, said) = run("explain ns/default", answers);
        assert!(
            said.contains("Root cause: of-a-later-release, at pod/p"),
            "{said}"
        );
        assert_eq!(said.contains("content-not-deleted"), is_a_cause, "{said}");
    }
}

#[test]
fn what_only_the_node_has_is_asked_in_its_agents_pod() {
    for (arguments, command) in [
        ("status n --exec -o json", "status --output=json"),
        ("explain p --bundle", "explain u --bundle=- --output=text"),
        ("explain gone --node n", "explain gone --output=text"),
        ("explain gone --node n -n a", "explain a/gone --output=text"),
        ("log n --pod p", "log --tail=50 --pod=p --output=text"),
    ] {
        let answers = vec![
            (
                "/api/v1/namespaces/cri-janitor/pods",
                list(json!([{"metadata": {"name": "agent"}}])),
            ),
            (POD, Answer::Object(diagnosed_pod(minutes_ago(1), "kill 7"))),
        ];
        let expected =
            format!("exec --namespace cri-janitor agent -- /usr/bin/cri-janitor {command}\n");
        assert_eq!(run(arguments, answers), (0, expected));
    }
}

#[test]
fn each_failure_names_its_cause() {
    let pods = "/api/v1/pods";
    for (arguments, answer, words) in [
        (
            "log n1",
            (pods, Answer::Silence),
            "no agent runs on node \"n1\"",
        ),
        (
            "explain p",
            (POD, Answer::Raw(404, "")),
            "name its node with --node",
        ),
        (
            "explain pvc/../x",
            (pods, Answer::Silence),
            "\"../x\" is not a Kubernetes name",
        ),
        (
            "explain job x",
            (pods, Answer::Silence),
            "\"job\" is not pod, namespace",
        ),
        (
            "free node/n",
            (pods, Answer::Silence),
            "only a pod can be freed",
        ),
        (
            "status",
            (pods, Answer::Raw(200, "<html>")),
            "the answer is not the API's",
        ),
        (
            "status -o json",
            (pods, Answer::Raw(410, "")),
            "\"error\": \"cannot list pods: 410",
        ),
        (
            "status --request-timeout 1s",
            (pods, Answer::Silence),
            "has not answered in 1s",
        ),
    ] {
        let (code, said) = run(arguments, vec![answer]);
        assert!(
            code == 1 && said.contains(words),
            "{arguments}: {code} {said}"
        );
    }
}

#[test]
fn commands_flags_and_values_are_completed() {
    for (words, offered) in [
        ("ex", "explain\n:4\n"),
        ("free --dr", "--dry-run\n:4\n"),
        ("status -o y", "yaml\n:4\n"),
        ("explain na", "namespace/\n:6\n"),
        ("explain node/", "node/n\n:4\n"),
    ] {
        let nodes = list(json!([{"metadata": {"name": "n"}}]));
        assert_eq!(
            run(
                &format!("__complete -- {words}"),
                vec![("/api/v1/nodes", nodes)]
            ),
            (0, offered.into())
        );
    }
    assert!(run("completion zsh", Vec::new()).1.contains("--dry-run"));
}
