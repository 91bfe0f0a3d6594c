//! What a cluster has and a test node lacks: a controller manager, the chart's roles, and accounts that have them.

use std::process::Command;
use std::sync::Once;

use super::account::{FORCER, FREER, READER};
use crate::support::shell::{Process, sh};

const CONTROLLERS: &str = "namespace,serviceaccount,root-ca-cert-publisher,pvc-protection,pv-protection,nodelifecycle,podgc";
const ROLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/plugin-rbac.yaml");

pub fn start() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // The controller for nodes reads DaemonSets.
        sh("nodectl start apiserver --runtime-config apps/v1=true");
        let mut manager = Command::new("kube-controller-manager");
        manager.args([
            "--kubeconfig=/etc/kubernetes/admin.conf",
            "--leader-elect=false",
            "--secure-port=0",
            "--root-ca-file=/etc/kubernetes/pki/apiserver.crt",
            "--node-monitor-grace-period=30s",
            "--node-monitor-period=2s",
            &format!("--controllers={CONTROLLERS}"),
        ]);
        Process::spawn(&mut manager, "controller-manager");
        let program = std::env::current_exe().unwrap();
        sh(&format!(
            "ln -s {0} $NODE_DIR/bin/kubectl-janitor; ln -s {0} $NODE_DIR/bin/kubectl_complete-janitor
             kubectl apply --validate=false -f {ROLES}",
            program.display()
        ));
        for account in [READER, FREER, FORCER] {
            account.create("default");
            account.bind_everywhere("cri-janitor-reader");
        }
        FREER.bind("kube-system", "Role", "cri-janitor-free");
        FORCER.bind("kube-system", "Role", "cri-janitor-free-force");
    });
}
