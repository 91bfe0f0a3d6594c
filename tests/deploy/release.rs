//! A tag is released to a registry on the control plane, and the cluster installs from there.

use serde_json::Value;

use crate::chart::helm;
use crate::harness::{Cluster, Host, REPO, VERSION, assert_has, here, package};
use crate::install::stick_a_pod;

/// The API server's certificate is good for this address, so the registry borrows it.
const REGISTRY: &str = "10.89.0.1:5000";
const HOME: &str = "https://forge.test/Some-One/cri-janitor";

pub fn a_tag_is_published_signed_and_installed_with_no_value() {
    let tools = here(&format!(
        "cd {REPO}; . scripts/lib/common.sh; install_missing skopeo:skopeo; {} fetch --quiet --locked
         scripts/fetch helm cosign syft docker-registry",
        env!("CARGO")
    ));
    let cluster = scopeguard::guard(Cluster::boot(), |cluster| cluster.take_down());
    let control = cluster.control();
    let node = cluster.add_node();
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().display();
    let setting = format!(
        "cd {folder}; export PATH={folder}/bin:{tools}:$PATH SSL_CERT_FILE=${{KUBECONFIG%/*}}/pki/ca.crt \
         COSIGN_PASSWORD= DOCKER_CONFIG={folder} XDG_CACHE_HOME={folder}/cache"
    );
    let attempt = |script: &str| control.attempt(&format!("{setting}\n{script}"));
    let run = |script: &str| attempt(script).success();

    run(SET_UP);
    let registry = control.start(&format!(
        "env -C {folder} PATH={tools} docker-registry serve registry.json >{folder}/registry.log"
    ));
    control.wait_for(&format!("curl -k https://{REGISTRY}/v2/"));
    let release = |tag: &str| {
        attempt(&format!(
            "REGISTRY={REGISTRY} COSIGN_KEY=$PWD/cosign.key GITHUB_SERVER_URL=https://forge.test \
             GITHUB_REPOSITORY=Some-One/cri-janitor GITHUB_REF_NAME={tag} GITHUB_SHA=c0ffee GITHUB_RUN_ID=7 \
             GITHUB_WORKFLOW_REF=Some-One/cri-janitor/.github/workflows/ci.yaml@refs/tags/{tag} \
             {REPO}/scripts/release $(dirname {}) plugins",
            package(".oci.tar")
        ))
    };
    release("v9.9.9").assert_fails(1, "the tag is v9.9.9");
    release(&format!("v{VERSION}")).success();

    let image = format!("{REGISTRY}/some-one/cri-janitor");
    let chart = format!("{REGISTRY}/some-one/charts/cri-janitor");
    the_files_are_whole_and_signed(&run);
    for artifact in [&image, &chart] {
        run(&format!("cosign verify {BY_THE_KEY} {artifact}:{VERSION}"));
        assert_has(&attested(&run, "slsaprovenance1", artifact), "c0ffee");
    }
    assert_has(&attested(&run, "cyclonedx", &image), "pkg:cargo/tokio@");

    trust_the_registry(node.0);
    let command = run("grep '^helm install' published/notes");
    assert_has(&command, &format!("oci://{chart}"));
    stick_a_pod(node.0);
    run(&command);
    run(&format!("{} test cri-janitor -n cri-janitor", helm()));
    control.sh("kubectl wait --for=delete pod/stuck --timeout=150s");
    let digest = run(&format!(
        "skopeo inspect --raw docker://{image}:{VERSION} | sha256sum | cut -d' ' -f1"
    ));
    assert_eq!(
        control.sh("kubectl -n cri-janitor get pods -l app.kubernetes.io/component=agent -o jsonpath={..spec..image}"),
        format!("{image}:{VERSION}@sha256:{digest}")
    );

    let rendered = run(&format!(
        "helm template oci://{chart} --set image.tag=other,monitoring.enabled=true"
    ));
    assert_has(&rendered, &format!("image: \"{image}:other\""));
    let runbook = format!("runbook_url: {HOME}/blob/v{VERSION}/docs/operations.md#crijanitordown");
    assert_has(&rendered, &runbook);
    registry.kill();
}

const BY_THE_KEY: &str = "--key cosign.pub --insecure-ignore-tlog";

/// `gh` stands in for the forge, and keeps what it is given.
const SET_UP: &str = r#"
    mkdir -p bin published plugins/{linux,darwin}-arm64
    for platform in plugins/*; do echo $platform >$platform/kubectl-janitor; done
    printf '%s\n' '#!/bin/bash' 'while [[ $1 != -- ]]; do shift; done' \
      "cp \"\${@:2}\" $PWD/published/ && cat >$PWD/published/notes" | install /dev/stdin bin/gh
    cosign generate-key-pair
    jq -n --arg pki "${SSL_CERT_FILE%/*}" '{version: "0.1", storage: {inmemory: {}},
      http: {addr: "10.89.0.1:5000", tls: {certificate: "\($pki)/apiserver.crt", key: "\($pki)/apiserver.key"}}}' \
      >registry.json"#;

fn attested(run: &impl Fn(&str) -> String, kind: &str, artifact: &str) -> String {
    run(&format!(
        "cosign verify-attestation {BY_THE_KEY} --type {kind} {artifact}:{VERSION} | jq -r .payload | base64 -d"
    ))
}

fn the_files_are_whole_and_signed(run: &impl Fn(&str) -> String) {
    let checked = run("cd published; sha256sum --check SHA256SUMS");
    for ending in [
        ".deb",
        ".rpm",
        ".oci.tar",
        ".tgz",
        ".cdx.json",
        "darwin-arm64.tar.gz",
        "janitor.yaml",
    ] {
        assert_has(&checked, &format!("{ending}: OK"));
    }
    run(&format!(
        "sums=published/SHA256SUMS
         cosign verify-blob {BY_THE_KEY} --bundle $sums.sigstore.json $sums
         cosign verify-blob-attestation {BY_THE_KEY} --type slsaprovenance1 --bundle $sums.provenance.sigstore.json $sums"
    ));
    let download =
        format!("uri: {HOME}/releases/download/v{VERSION}/kubectl-janitor-{VERSION}-linux-arm64");
    assert_has(&run("cat published/janitor.yaml"), &download);
    let sbom: Value = serde_json::from_str(&run("cat published/*.cdx.json")).unwrap();
    let components = sbom["components"].as_array().unwrap();
    let has = |name: &str| components.iter().any(|it| it["name"] == name);
    assert!(has("h2") && !has("proptest"), "{sbom}");
}

fn trust_the_registry(node: Host) {
    node.sh(
        "cp /etc/kubernetes/pki/ca.crt /etc/ssl/certs/cluster.pem; systemctl restart containerd",
    );
}
