//! Ordinary use of a node through the proxy, and status calls that hang.

use std::process::Stdio;

use k8s_cri::v1::RemovePodSandboxRequest;

use crate::support::pod::Pod;
use crate::support::shell::Process;
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, eventually, throughout, until};
use crate::support::{api, cri, janitor, node, stall};

pub fn exec_logs_and_port_forward(name: &str) {
    let pod = Spec::secret(name)
        .script("echo hello; httpd -h /v; trap exit TERM; sleep 9999 & wait")
        .start();
    assert_eq!(
        pod.sh("echo typed | kubectl exec -i $NAME -- cat - /v/key"),
        "typed\nvalue"
    );
    until("the log is there", || {
        pod.sh("kubectl logs $NAME") == "hello"
    });
    let forward = Process::spawn(
        pod.command("exec kubectl port-forward $NAME 8080:80")
            .stdin(Stdio::null()),
        "kubectl",
    );
    until("the port is forwarded", || {
        pod.succeeds(r#"test "$(curl -fs 127.0.0.1:8080/key)" = value"#)
    });
    forward.kill();
}

pub fn pod_starts_and_goes(name: &str) {
    let pod = Spec::secret(name).start();
    assert_eq!(pod.sh("kubectl exec $NAME -- cat /v/key"), "value");
    pod.delete();
    pod.await_gone();
}

pub fn serve_a_stalling_runtime() {
    stall::start();
    janitor::configure("");
    janitor::start(&["--runtime-endpoint", stall::SOCKET]);
    node::start_kubelet(janitor::SOCKET);
}

/// The kubelet asks for statuses one by one in a single loop, and waits two minutes for each.
pub fn statuses_of_twenty_pods_hang(name: &str) {
    let mut pods: Vec<_> = (0..20)
        .map(|number| Spec::empty_dir(&format!("{name}-{number}")).create())
        .collect();
    pods.iter_mut().for_each(Pod::await_ready);
    let node_readiness = || api::condition(&api::get(api::NODE).unwrap(), "Ready");
    let ready_since = node_readiness()["lastTransitionTime"].clone();

    let running = pods.iter().map(Pod::running);
    stall::only(
        running
            .clone()
            .flat_map(|run| [run.sandbox.clone(), run.container.clone()])
            .collect(),
    );
    // It asks only about a pod that has changed.
    running.for_each(|run| run.process.kill());
    until("status calls hang", || stall::calls_held() > 0);
    let newcomer = Spec::empty_dir(name).create();
    eventually(|| {
        match (
            api::is_ready(&newcomer.object().unwrap()),
            stall::calls_held(),
        ) {
            (true, 20..) => Ok(()),
            (ready, held) => Err(format!("the new pod is ready: {ready}; calls held: {held}")),
        }
    });
    assert_eq!(node_readiness()["status"], "True");
    assert_eq!(node_readiness()["lastTransitionTime"], ready_since);
    assert!(
        pods.iter()
            .all(|pod| pod.running().pause.is_some_and(Process::is_alive)),
        "a sandbox was recreated on an invented status"
    );

    stall::only(Vec::new());
    pods.iter().for_each(|pod| pod.await_restart(1));
}

/// The kubelet's collector removes many sandboxes in a row, and no call waits for its reconcile behind a slow runtime.
pub fn reconciles_do_not_pile_up_on_a_slow_runtime(_: &str) {
    node::stop("kubelet");
    stall::cycle(&[stall::Phase::Takes(1)]);
    for number in 0..30 {
        let request = RemovePodSandboxRequest {
            pod_sandbox_id: format!("gone{number}"),
        };
        cri::call(cri::v1(janitor::SOCKET).remove_pod_sandbox(request)).unwrap();
    }
    until("the runtime is asked for a list", || {
        stall::most_lists_at_once() > 0
    });
    throughout(WATCH / 2, || assert_eq!(stall::most_lists_at_once(), 1));
}
