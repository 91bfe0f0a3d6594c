//! What the Helm chart renders, with no cluster.

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use crate::harness::{BINARY, REPO, VERSION, assert_has, here};
use deploy::rollout::HOSTLESS;
use deploy::rollout::controller::Declaration;

pub fn helm() -> String {
    here(&format!("{REPO}/scripts/fetch helm")) + "/helm"
}

pub fn helm_4() -> String {
    here(&format!("{REPO}/scripts/fetch helm=4")) + "/helm"
}

pub fn template(options: &str) -> String {
    format!(
        "{} template cri-janitor {REPO}/charts/cri-janitor --namespace cri-janitor --skip-tests {options}",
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
        "run scripts/render-chart"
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

pub fn the_agent_keeps_off_the_nodes_that_a_rollout_does() {
    let agent = &rendered("", "DaemonSet")[0]["spec"]["template"]["spec"];
    let required =
        &agent["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let hostless =
        HOSTLESS.map(|(key, value)| json!({"key": key, "operator": "NotIn", "values": [value]}));
    assert_eq!(
        required["nodeSelectorTerms"],
        json!([{"matchExpressions": hostless}])
    );
}

pub fn its_readme_is_made_from_its_values() {
    let made = here(&format!(
        "cd {REPO}; $(scripts/fetch helm-docs)/helm-docs --chart-search-root charts --sort-values-order file --dry-run"
    ));
    let shipped = here(&format!("cat {REPO}/charts/cri-janitor/README.md"));
    assert_eq!(shipped, made, "run scripts/render-chart");
    assert!(!shipped.contains("|  |"), "a value has no description");
}

pub fn the_image_is_a_map_or_a_string() {
    let digest = format!("sha256:{:064}", 1);
    for (values, image) in [
        ("image=a.test/b:1".into(), "a.test/b:1".into()),
        (
            "image.repository=a.test/b".into(),
            format!("a.test/b:{VERSION}"),
        ),
        ("image.tag=7".into(), "localhost/cri-janitor:7".into()),
        (
            format!("image.tag=7,image.digest={digest}"),
            format!("localhost/cri-janitor:7@{digest}"),
        ),
    ] {
        let (values, image): (String, String) = (values, image);
        let text = here(&template(&format!("--set proxy.enabled=true,{values}")));
        // The agent, the controller and the rollout.
        assert_eq!(text.matches(&format!("\"{image}\"")).count(), 3, "{text}");
    }
}

pub fn the_usual_values_reach_the_agent_and_the_controller() {
    let own = |who: &str| {
        json!({
            "affinity": {"podAffinity": {}}, "updateStrategy": {"type": who}, "extraArgs": [format!("--{who}")],
            "serviceAccount": {"create": false, "name": who},
        })
    };
    let mut values = own("agents");
    values.as_object_mut().unwrap().extend(
        [
            (
                "proxy",
                json!({"enabled": true, "controller": own("controllers")}),
            ),
            ("image", json!({"pullPolicy": "Never"})),
            (
                "podLabels",
                json!({"team": "a", "app.kubernetes.io/name": "other"}),
            ),
            ("podAnnotations", json!({"note": "b"})),
            ("extraEnv", json!([{"name": "C", "value": "c"}])),
            ("nameOverride", json!("ignored")),
            ("fullnameOverride", json!("mine")),
            ("rbac", json!({"create": false})),
            ("monitoring", json!({"enabled": true})),
        ]
        .map(|(key, value)| (key.into(), value)),
    );
    let text = here(&template(&format!("--values - <<<'{values}'")));
    let all = objects(&text);
    for (name, who, strategy) in [
        ("mine-agent", "agents", "updateStrategy"),
        ("mine-controller", "controllers", "strategy"),
    ] {
        let is_its = |it: &&Value| it["metadata"]["name"] == name && it["apiVersion"] == "apps/v1";
        let spec = &all.iter().find(is_its).unwrap()["spec"];
        let (metadata, pod) = (&spec["template"]["metadata"], &spec["template"]["spec"]);
        let container = &pod["containers"][0];
        let last = |list: &str| container[list].as_array().unwrap().last().unwrap();
        assert_eq!(spec[strategy], json!({"type": who}));
        assert_eq!(metadata["labels"]["team"], "a");
        assert_eq!(metadata["labels"]["app.kubernetes.io/name"], "cri-janitor");
        assert_eq!(metadata["annotations"]["note"], "b");
        assert_eq!(pod["serviceAccountName"], who);
        assert_eq!(pod["affinity"]["podAffinity"], json!({}));
        assert_eq!(container["imagePullPolicy"], "Never");
        assert_eq!(*last("args"), format!("--{who}"));
        assert_eq!(last("env")["name"], "C");
        assert_has(&text, &format!("=\"{name}\""));
    }
    assert_has(&text, "system:serviceaccount:cri-janitor:controllers");
    for absent in [
        "rbac.authorization",
        "kind: ServiceAccount",
        "--own-account",
        "runbook_url",
    ] {
        assert!(!text.contains(absent), "{absent}");
    }
}

pub fn a_wrong_value_is_refused_by_name() {
    for (value, name) in [
        ("mode=Repair", "mode"),
        ("image=cri-janitor:0.1.0", "image"),
        ("image=someone/cri-janitor:0.1.0", "image"),
        ("image=registry.example/cri-janitor:latest", "image"),
        ("image.repository=cri-janitor", "repository"),
        ("image.tag=latest", "tag"),
        ("image.digest=abc", "digest"),
        ("image.pullPolicy=always", "pullPolicy"),
        ("fullnameOverride=Janitor", "fullnameOverride"),
        ("rbac=null", "--reset-then-reuse-values"),
        (
            "monitoring.enabled=true,monitoring.runbookURL=docs/operations.md",
            "runbookURL",
        ),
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
