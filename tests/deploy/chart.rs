//! What the Helm chart renders, with no cluster.

use serde_json::Value;

use crate::harness::{BINARY, REPO, VERSION, assert_has, here};

pub fn helm() -> String {
    here(&format!("{REPO}/scripts/fetch helm")) + "/helm"
}

fn template(options: &str) -> String {
    format!(
        "{} template cri-janitor {REPO}/charts/cri-janitor --namespace cri-janitor {options}",
        helm()
    )
}

fn objects(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

pub fn rendered(options: &str, kind: &str) -> Vec<Value> {
    objects(&here(&template(options)))
        .into_iter()
        .filter(|object| object["kind"] == kind)
        .collect()
}

pub fn the_plain_manifests_agree_with_it() {
    let shipped = std::fs::read_to_string(format!("{REPO}/deploy/agent.yaml")).unwrap();
    assert_eq!(
        objects(&shipped),
        objects(&here(&template(""))),
        "render deploy/agent.yaml again"
    );
    assert_has(
        &shipped,
        &format!("image: \"localhost/cri-janitor:{VERSION}\""),
    );
    assert_has(
        &here(&format!("{} show chart {REPO}/charts/cri-janitor", helm())),
        &format!("appVersion: {VERSION}"),
    );

    // The command may make its namespace, and the chart's uninstaller stops the controller.
    let rights = |objects: Vec<Value>| -> Vec<Value> {
        let is_the_rollouts = |object: &Value| {
            object["metadata"]["name"]
                .as_str()
                .unwrap()
                .ends_with("rollout")
        };
        let rules = objects
            .into_iter()
            .filter(is_the_rollouts)
            .flat_map(|it| it["rules"].as_array().cloned())
            .flatten();
        rules
            .filter(|rule| {
                rule["resources"][0] != "namespaces" && rule["resources"][0] != "deployments"
            })
            .collect()
    };
    let of_the_chart = rights(objects(&here(&template("--set proxy.enabled=true"))));
    assert!(!of_the_chart.is_empty());
    assert_eq!(
        of_the_chart,
        rights(objects(&here(&format!("{BINARY} rollout manifests"))))
    );
}

pub fn a_wrong_value_is_refused_by_name() {
    for (value, name) in [
        ("mode=Repair", "mode"),
        ("image=cri-janitor:0.1.0", "image"),
        ("image=someone/cri-janitor:0.1.0", "image"),
        ("image=registry.example/cri-janitor:latest", "image"),
        ("config.patience=30", "patience"),
        ("config.patiense=30s", "patiense"),
        ("config.repairs.thow=false", "thow"),
        ("config.skip[0].namespaces=a", "namespaces"),
        ("proxy.steps={0}", "steps"),
        ("proxy.enable=true", "enable"),
    ] {
        assert_has(
            &here(&format!("! {} 2>&1", template(&format!("--set '{value}'")))),
            name,
        );
    }
}

pub fn the_binary_reads_every_setting_that_the_values_can_hold() {
    let values = r#"--set-json 'config={"patience": "1m", "max-repairs-per-minute": 5, "status-timeout": "4s",
        "listen": "/a", "runtime-endpoint": "unix:///b", "kubeconfig": "/c", "kubelet-root": "/d", "state-dir": "/e",
        "metrics-address": ":1", "repairs": {"kill": false}, "skip": [{"namespace": "a"}],
        "force": [{"labels": {"example.com/b": "c"}}]}' --set mode=observe"#;
    let text = rendered(values, "ConfigMap")[0]["data"]["config.toml"]
        .as_str()
        .unwrap()
        .to_owned();
    let policy = engine::config::Config::parse(text.as_bytes())
        .unwrap()
        .policy();
    assert_eq!(
        (
            policy.max_repairs_per_minute,
            policy.rules.skip.len(),
            policy.rules.force.len()
        ),
        (5, 1, 1)
    );
    assert_eq!(policy.mode.to_string(), "observe");
}
