//! `install`, `uninstall`, and the host's own way back.

use serde_json::json;

use crate::harness::{BINARY, Host, assert_has, package};
use crate::{doctor, volumes};

pub const PROXY_FLAG: &str = "--container-runtime-endpoint=unix:///run/cri-janitor/cri.sock";

pub fn the_deb_frees_a_stuck_pod_and_goes_without_a_trace(node: Host) {
    let deb = package(".deb");
    let control = node.cluster.control();
    let assert_undisturbed = node.start_bystander();
    let files = node.kubelet_files();
    let kubelet = node.main_pid("kubelet");

    node.sh(&format!("dpkg -i {deb}"));
    assert_has(
        &node.sh("cri-janitor install --dry-run"),
        "Would name /run/cri-janitor/cri.sock in /var/lib/kubelet/config.yaml",
    );
    assert_eq!(
        (
            node.kubelet_files(),
            node.main_pid("kubelet"),
            node.traces()
        ),
        (files.clone(), kubelet, String::new())
    );
    assert!(!node.kubelet_is_connected());

    assert_has(
        &node.sh("cri-janitor install"),
        "Installed, in observe mode",
    );
    assert!(node.kubelet_is_connected());
    node.sh(
        "grep -q cri-janitor /var/lib/kubelet/instance-config.yaml; ! systemctl is-active cri-janitor-revert.timer",
    );
    assert_eq!(doctor::not_ok(node), [""; 0]);
    let pids = || (node.main_pid("kubelet"), node.main_pid("cri-janitor"));
    let installed = pids();
    assert_eq!(
        node.sh("cri-janitor install"),
        "Already installed, in observe mode"
    );
    assert_eq!(pids(), installed);

    stick_a_pod(node);
    assert_has(
        &node.sh("cri-janitor install --mode repair"),
        "Installed, in repair mode",
    );
    control.sh("kubectl wait --for=delete pod/stuck --timeout=150s");
    free_frozen_pods(node);

    // An upgrade hands over to the new binary.
    let before = pids();
    node.sh(&format!("dpkg -i {deb}"));
    assert!(pids().0 == installed.0 && pids().1 != before.1);
    assert_eq!(
        node.sh(&format!("readlink /proc/{}/exe", pids().1)),
        "/usr/bin/cri-janitor"
    );

    let conditions = || {
        control.sh(&format!(
            "kubectl get node {} -o 'jsonpath={{.status.conditions[*].type}}'",
            node.name
        ))
    };
    crate::harness::eventually("the condition is set", || {
        conditions().contains("TeardownStuck")
    });
    let before = (node.kubelet_files(), node.traces(), pids());
    assert_has(
        &node.sh("cri-janitor uninstall --dry-run"),
        "Would restart kubelet.service",
    );
    assert_eq!((node.kubelet_files(), node.traces(), pids()), before);
    node.assert_kubelet_uses_proxy();
    // Removing the package uninstalls first, and keeps what someone else has added meanwhile.
    node.sh("echo 'maxPods: 50' >>/var/lib/kubelet/config.yaml");
    assert_has(&node.sh("dpkg -r cri-janitor"), "Uninstalled");
    node.sh("cd /var/lib/kubelet; [ \"$(tail -n 1 config.yaml)\" = 'maxPods: 50' ]; sed -i '$d' config.yaml");
    assert_eq!(
        (node.kubelet_files(), node.traces()),
        (files, String::new())
    );
    assert!(!conditions().contains("TeardownStuck"));
    assert_eq!(node.sh(&format!("{BINARY} uninstall")), "Not installed");
    node.assert_runs_pods();
    assert_undisturbed();
}

/// With the systemd cgroup driver. Under the v1 freezer a task takes no signal, so only a thaw ends these pods.
fn free_frozen_pods(node: Host) {
    let cluster = node.cluster;
    for (name, freeze) in [
        ("frozen-pod", "${scope%/*}"),
        ("frozen-container", "$scope"),
    ] {
        cluster.start_pod(name, node.name, json!({}), json!({}));
        let id = cluster
            .pod_field(name, "status.containerStatuses[0].containerID")
            .replace("containerd://", "");
        let frozen = node.sh(&format!(
            "top=/sys/fs/cgroup; [ ! -d $top/freezer ] || top+=/freezer
             scope=$(find $top/kubepods.slice -name cri-containerd-{id}.scope); cd {freeze}; pwd
             if [ -e freezer.state ]; then echo FROZEN >freezer.state; else echo 1 >cgroup.freeze; fi"
        ));
        assert_has(&frozen, "/kubepods-besteffort-pod");
        cluster
            .control()
            .sh(&format!("kubectl delete pod {name} --wait=false"));
    }
    cluster
        .control()
        .sh("kubectl wait --for=delete pod/frozen-pod pod/frozen-container --timeout=150s");
    cluster
        .control()
        .wait_for("kubectl get events --field-selector involvedObject.name=frozen-pod | grep 'slice is frozen'");
}

/// Deletes a pod whose volume a host process keeps busy, and waits until the kubelet has failed on it.
pub fn stick_a_pod(node: Host) {
    let cluster = node.cluster;
    let spec = json!({"volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}]});
    let uid = cluster.start_pod(
        "stuck",
        node.name,
        spec,
        json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}),
    );
    node.sh(&format!(
        "setsid -f sleep infinity </var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/v &>/dev/null"
    ));
    cluster
        .control()
        .sh("kubectl delete pod stuck --wait=false");
    node.wait_for(&format!(
        "[ $(journalctl -u kubelet | grep -c '{uid}.*UnmountVolume.TearDown failed') -ge 3 ]"
    ));
    assert_eq!(cluster.pod_field("stuck", "metadata.uid"), uid);
}

pub fn uninstall_puts_back_parked_volumes_with_the_proxy_and_the_api_server_down(node: Host) {
    // As kubeadm set it up to 1.33.
    node.sh("cd /var/lib/kubelet; rm instance-config.yaml; sed -i /containerRuntimeEndpoint/d config.yaml
             sed -i 's|=\"|&--container-runtime-endpoint=unix:///var/run/containerd/containerd.sock |' kubeadm-flags.env
             chmod 600 kubeadm-flags.env; systemctl restart kubelet");
    let files = node.kubelet_files();
    node.sh(&format!(
        "{BINARY} install --mode repair; grep -qe {PROXY_FLAG} /var/lib/kubelet/kubeadm-flags.env"
    ));
    assert!(node.kubelet_is_connected());

    let data = volumes::park_a_live_pods_volume(node);

    node.sh(
        "systemctl stop cri-janitor.socket; ip route add unreachable 10.89.0.1
             echo 'not toml' >>/etc/cri-janitor/config.toml",
    );
    assert_has(&node.sh("cri-janitor uninstall"), "Put back");
    assert!(
        volumes::is_in_place(node, &data),
        "the volume is still parked"
    );
    assert_eq!(node.sh(&format!("cat {data}/file")), "precious");
    assert_eq!(node.kubelet_files(), files);
    assert_eq!(
        node.traces(),
        "/etc/cri-janitor/config.toml",
        "a config file that the operator edited stays"
    );
    node.sh("ip route del unreachable 10.89.0.1; systemctl restart kubelet");
    node.assert_runs_pods();
}

pub fn the_host_reverts_by_itself_when_the_new_binary_cannot_run(node: Host) {
    let files = node.kubelet_files();
    let kubelet = node.main_pid("kubelet");
    node.attempt(&format!("{BINARY} install --binary /bin/false"))
        .assert_fails(1, "does not relay, so nothing was changed");
    assert_eq!(
        (node.main_pid("kubelet"), node.traces()),
        (kubelet, String::new())
    );

    // The installer dies with the kubelet already moved, the binary is ruined, and the node loses power.
    // The timer is held back until then, so that it must come up with the boot.
    node.sh(&format!(
        "exec 3< <(exec {BINARY} install); grep -q 'Waiting for the node' <&3; kill -STOP $!
         systemctl stop cri-janitor-revert.timer cri-janitor-revert.service; kill -KILL $!
         touch /var/lib/cri-janitor/install/undo/.cri-janitor-1.draft
         rm /usr/local/bin/cri-janitor; head -c 4096 {BINARY} | install /dev/stdin /usr/local/bin/cri-janitor"
    ));
    assert_ne!(node.kubelet_files(), files);
    node.reboot();
    node.wait_for("test -e /var/lib/cri-janitor/install/reverted && ! systemctl is-active cri-janitor-revert.service");
    node.wait_for("! test -e /var/lib/cri-janitor/install/revert.sh");
    assert_eq!(
        (node.kubelet_files(), node.traces()),
        (files, String::new())
    );
    assert!(!node.holds("test -e /var/lib/cri-janitor/install/reverting"));
    assert_has(
        &node.journal("-t cri-janitor-revert"),
        "Reverting the installation",
    );
    node.assert_runs_pods();
}

pub fn a_failed_upgrade_goes_back_to_the_old_binary_though_calls_keep_arriving(node: Host) {
    node.sh(&format!(
        "{BINARY} install --service-only
         install /dev/stdin /opt/broken <<'WRAPPER'
#!/bin/sh
[ \"$*\" != serve ] || set -- serve --runtime-endpoint /run/nowhere.sock
exec {BINARY} \"$@\"
WRAPPER"
    ));
    // Whenever the service is down, a call makes systemd start the binary that is on the disk at that moment.
    let caller =
        node.start("sh -c 'while :; do curl -s --unix-socket /run/cri-janitor/cri.sock localhost; done >/dev/null'");
    node.attempt(&format!(
        "{BINARY} install --service-only --binary /opt/broken --timeout 2s"
    ))
    .assert_fails(1, "the installation was reverted");
    caller.kill();
    assert_eq!(
        node.sh(&format!(
            "readlink /proc/{}/exe",
            node.main_pid("cri-janitor")
        )),
        "/usr/local/bin/cri-janitor"
    );
    assert_eq!(
        node.sh("cri-janitor install --service-only"),
        "Already installed, in observe mode"
    );
}

pub fn a_wrappers_flag_is_refused_with_the_line_to_add(node: Host) {
    let set_extra_flag = |flag: &str| {
        node.sh(&format!(
            "echo KUBELET_EXTRA_ARGS={flag} >/etc/default/kubelet; systemctl restart kubelet"
        ))
    };
    node.sh("cd /usr/local/bin; real=$(readlink kubelet); mv kubelet kubelet.real
             printf '#!/bin/sh\\nexec %s \"$@\" --container-runtime-endpoint=/run/containerd/containerd.sock' $real >kubelet
             chmod +x kubelet; systemctl restart kubelet");
    node.wait_for("curl -fs http://127.0.0.1:10248/healthz");
    let files = node.kubelet_files();
    node.attempt(&format!("{BINARY} install"))
        .assert_fails(1, PROXY_FLAG);
    assert_eq!(node.traces(), "");
    node.sh("mv /usr/local/bin/kubelet{.real,}");

    // rpm does not know that Debian has a shell.
    let rpm = "rpm --dbpath /var/lib/rpm --nodeps";
    node.sh(&format!(
        "{rpm} --install {}; cri-janitor install --service-only",
        package(".rpm")
    ));
    set_extra_flag(PROXY_FLAG);
    node.assert_kubelet_uses_proxy();
    node.attempt(&format!("{rpm} --erase cri-janitor"))
        .assert_fails(1, "/etc/default/kubelet points the kubelet at the proxy");
    assert!(node.kubelet_is_connected());
    set_extra_flag("");
    uninstall_leaves_no_kubelet_without_a_runtime(node);
    assert_has(
        &node.sh(&format!("{rpm} --erase cri-janitor")),
        "Uninstalled",
    );
    assert_eq!(
        (node.kubelet_files(), node.traces()),
        (files, String::new())
    );
}

/// Ends with the kubelet still connected to the proxy, though no file names it any more.
fn uninstall_leaves_no_kubelet_without_a_runtime(node: Host) {
    let drop_in = |lines: &str| {
        node.sh(&format!(
            "mkdir -p /etc/systemd/system/kubelet.service.d; cd $_
             printf '[Service]\\n{lines}\\n' >site.conf; systemctl daemon-reload"
        ))
    };
    let assert_refused = |cause: &str| {
        let pids = || (node.main_pid("cri-janitor"), node.main_pid("kubelet"));
        let before = pids();
        node.attempt("cri-janitor uninstall").assert_fails(1, cause);
        assert_eq!(pids(), before);
    };
    node.wait_for("pgrep -x kubelet");
    // What the kubelet would get at its next start.
    node.sh(&format!(
        "echo KUBELET_EXTRA_ARGS={PROXY_FLAG} >/etc/site.env; mkdir /etc/site.d"
    ));
    drop_in("EnvironmentFile=/etc/site.env");
    assert_refused("/etc/site.env points the kubelet at the proxy");
    drop_in("EnvironmentFile=-/etc/site.d");
    assert_refused("cannot read /etc/site.d");
    node.sh("printf 'apiVersion: kubelet.config.k8s.io/v1beta1\\nkind: KubeletConfiguration\\n' >/etc/site.d/a.conf
             echo containerRuntimeEndpoint: unix:///run/cri-janitor/cri.sock >>/etc/site.d/a.conf
             echo KUBELET_EXTRA_ARGS=--config-dir=/etc/site.d >/etc/site.env");
    drop_in("EnvironmentFile=/etc/site.env");
    assert_refused("/etc/site.d/a.conf points the kubelet at the proxy");

    // No file that systemd knows of tells what a wrapper adds.
    node.sh("systemctl restart kubelet");
    node.assert_kubelet_uses_proxy();
    node.sh(&format!(
        "printf '#!/bin/sh\\nexec /usr/local/bin/kubelet \"$@\" {PROXY_FLAG}\\n' | install /dev/stdin /opt/wrapper
         mv /etc/site.d/a.conf /etc/site.d/a.off"
    ));
    drop_in("ExecStart=\\nExecStart=/opt/wrapper $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS");
    node.attempt("cri-janitor uninstall")
        .assert_fails(1, "so the proxy was started again");
    node.assert_kubelet_uses_proxy();
    assert_refused("The running kubelet's command line points the kubelet at the proxy");

    drop_in("EnvironmentFile=/etc/site.env");
    node.sh("mv /etc/site.d/a.off /etc/site.d/a.conf; systemctl restart kubelet");
    node.assert_kubelet_uses_proxy();
    node.sh("rm /etc/site.d/a.conf");
    assert_has(
        &node.sh("cri-janitor uninstall --dry-run"),
        "Would restart kubelet.service",
    );
}
