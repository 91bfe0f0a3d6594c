//! What the Helm chart renders, with no cluster.

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::Value;

use crate::harness::{BINARY, REPO, VERSION, assert_has, here};
use deploy::rollout::controller::Declaration;

pub fn helm() -> String {
    here(&format!("{REPO}/scripts/fetch helm")) + "/helm"
}

pub fn helm_4() -> String {
    here(&format!("{REPO}/scripts/fetch helm=4")) + "/helm"
}

pub fn template(options: &str) -> String {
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

    // A hook is skipped by a rollback, and `helm template | kubectl apply` would run it at once.
    let with_the_proxy = here(&template("--set proxy.enabled=true"));
    assert!(!with_the_proxy.contains("helm.sh/hook") && !with_the_proxy.contains("nodes/proxy"));
    let of_the_chart = objects(&with_the_proxy);
    let printed = objects(&here(&format!("{BINARY} rollout manifests --node-policy")));
    for object in printed.iter().filter(|it| it["kind"] != "Namespace") {
        let is_same = |other: &&Value| {
            other["kind"] == object["kind"]
                && other["metadata"]["name"] == object["metadata"]["name"]
        };
        let own = of_the_chart.iter().find(is_same).unwrap();
        let rules = |object: &Value| object["rules"].as_array().cloned().unwrap_or_default();
        assert!(rules(own).starts_with(&rules(object)), "{own}");
    }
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
        ("proxy.enabled=true,proxy.steps={50%,10%}", "steps"),
        ("proxy.enabled=true,proxy.steps={2,2}", "steps"),
        ("proxy.modes={repair,observe}", "modes"),
        ("proxy.soak=0s", "soak"),
        ("proxy.nodeTimeout=500ms", "nodeTimeout"),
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

    let declared = |more: &str| {
        let maps = rendered(
            &format!("{values} --set proxy.enabled=true,{more}"),
            "ConfigMap",
        );
        let map = maps
            .into_iter()
            .find(|it| it["metadata"]["name"] == "cri-janitor-proxy");
        Declaration::from(serde_json::from_value::<ConfigMap>(map.unwrap()).unwrap())
    };
    let observing = declared("proxy.pool.a=b,proxy.steps='{2,10%,500}',proxy.soak=1h30m")
        .spec
        .unwrap();
    assert_eq!((observing.soak_seconds, observing.steps.len()), (5400, 3));
    let forcing = declared("mode=force").spec.unwrap();
    assert_eq!(
        forcing.installer(),
        observing.installer(),
        "a mode is no new version"
    );
}
