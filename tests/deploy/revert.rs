//! The host's revert, on a node that others have changed since the installation began.

use crate::harness::{BINARY, Host, OLDEST, assert_has, old_binary};
use crate::install::PROXY_FLAG;

const CONFIG: &str = "/etc/cri-janitor/config.toml";
pub const REVERT: &str = "systemctl start cri-janitor-revert.service";

/// The installer dies before it confirms, and the timer is held back.
pub fn install_unconfirmed(node: Host, command: &str) {
    node.sh(&format!(
        "exec 3< <(exec {command}); grep -q 'Waiting for the node' <&3; kill -STOP $!
         systemctl stop cri-janitor-revert.timer cri-janitor-revert.service; kill -KILL $!
         flock /run/cri-janitor/install.lock true; test -d /var/lib/cri-janitor/install/undo"
    ));
}

pub fn it_undoes_only_its_own_change_and_leaves_no_kubelet_without_a_runtime(node: Host) {
    let files = node.kubelet_files();
    node.sh(&format!(
        "mkdir /etc/cri-janitor; echo \"mode = 'observe' # [for] now/.*\" >{CONFIG}"
    ));
    let change_files = || {
        node.sh(&format!(
            "echo 'maxPods: 50' >>/var/lib/kubelet/config.yaml; echo '# new' >>{CONFIG}"
        ))
    };
    let ruin_binary = || node.sh("install /bin/false /usr/local/bin/cri-janitor");
    let assert_reverted = || {
        assert_eq!(
            node.sh("tail -n 1 /var/lib/kubelet/config.yaml"),
            "maxPods: 50"
        );
        assert_eq!(
            node.sh(&format!("cat {CONFIG}")),
            "mode = 'observe' # [for] now/.*\n# new"
        );
        node.sh(&format!(
            "sed -i '$d' /var/lib/kubelet/config.yaml {CONFIG}"
        ));
        assert_eq!(
            (node.kubelet_files(), node.traces()),
            (files.clone(), CONFIG.into())
        );
        assert_eq!(
            node.sh("find /var/lib/cri-janitor -name 'last-config*'"),
            ""
        );
        node.wait_for("ss -xpH | grep '\"kubelet\"'");
    };

    install_unconfirmed(
        node,
        &format!("{BINARY} install --mode repair --patience 1m"),
    );
    change_files();
    ruin_binary();
    node.sh(&format!(
        "echo KUBELET_EXTRA_ARGS={PROXY_FLAG} >/etc/site.env; mkdir /etc/systemd/system/kubelet.service.d; cd $_
         printf '[Service]\\nEnvironmentFile=/etc/site.env\\n' >site.conf; systemctl daemon-reload"
    ));
    let proxy = node.main_pid("cri-janitor");
    assert!(
        !node.holds(REVERT),
        "the revert took the proxy from a kubelet that points at it"
    );
    assert_eq!(node.main_pid("cri-janitor"), proxy);
    assert_has(
        &node.journal("-t cri-janitor-revert"),
        "/etc/site.env points the kubelet at the proxy",
    );
    node.attempt(&format!("{BINARY} uninstall"))
        .assert_fails(1, "/etc/site.env points the kubelet at the proxy");
    node.sh(&format!(": >/etc/site.env; {REVERT}"));
    assert_reverted();

    // The oldest version recorded only its copies.
    install_unconfirmed(node, &format!("{} install", old_binary(OLDEST)));
    change_files();
    install_unconfirmed(node, &format!("{BINARY} install --mode force"));
    ruin_binary();
    node.sh(REVERT);
    assert_reverted();
}
