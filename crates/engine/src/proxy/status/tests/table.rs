//! Each row of the table in `docs/status.md`, and where it must not apply.

use futures_util::future::join_all;
use tokio::time::sleep;

use super::Behaviour::*;
use super::Phase::*;
use super::*;

const USELESS: Behaviour = Omits;

fn keeps_future_field(got: &Got) -> bool {
    got.result
        .as_ref()
        .unwrap()
        .windows(model::FUTURE_FIELD.len())
        .any(|bytes| bytes == model::FUTURE_FIELD)
}

#[tokio::test(start_paused = true)]
async fn real_answers_pass_and_cost_no_other_call() {
    let bench = Bench::new("containerd");
    for behaviour in [
        Answers,
        Slow(TIMEOUT / 2),
        Fails(Code::NotFound, "gone"),
        Fails(Code::Internal, "odd"),
    ] {
        for id in ["s", "c"] {
            assert!(
                bench
                    .after_a_real_answer(id, Running, Running, behaviour)
                    .await
                    .1
                    .from_runtime
            );
        }
    }
    assert_eq!(bench.runtime().calls.len(), 16);
    assert!(bench.layer.probes.is_empty());
}

#[tokio::test(start_paused = true)]
async fn no_such_container_is_not_found_unless_it_may_run() {
    let bench = Bench::new("docker");
    let calls = [
        ("s1", Method::PodSandboxStatus, Code::NotFound),
        ("s1", Method::StopPodSandbox, Code::Ok),
        ("s1", Method::RemovePodSandbox, Code::Ok),
        ("c1", Method::ContainerStatus, Code::NotFound),
        ("c1", Method::StopContainer, Code::Ok),
        ("c1", Method::RemoveContainer, Code::Ok),
    ];
    for (id, method, amended) in calls {
        let cases = [
            (Gone, Answers, amended),
            (Ended, Answers, amended),
            (Running, Answers, Code::Unknown),
            (Gone, Fails(Code::Unavailable, "down"), Code::Unknown),
            (Gone, Hangs, Code::Unknown),
        ];
        for (phase, lists, code) in cases {
            bench.set(id, phase, NO_SUCH_CONTAINER);
            bench.runtime().lists = lists;
            assert_eq!(
                bench.end(method, id).await.code(),
                code,
                "{method:?} {phase:?} {lists:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_container_in_an_unknown_state_may_run() {
    let bench = Bench::new("docker");
    bench.set("c", Unknown, NO_SUCH_CONTAINER);
    assert_eq!(bench.status("c").await.code(), Code::Unknown);
    assert_eq!(
        bench.end(Method::StopContainer, "c").await.code(),
        Code::Unknown
    );
}

#[tokio::test(start_paused = true)]
async fn addresses_that_cannot_be_read_are_not_taken_for_gone() {
    let bench = Bench::new("docker");
    bench.add_process(10, "s", Netns::WithAddresses);
    let inet6 = bench.procfs.path().join("10/net/if_inet6");
    std::fs::remove_file(&inet6).unwrap();
    let (_, without_ipv6) = bench
        .after_a_real_answer("s", Running, Running, Omits)
        .await;
    assert_eq!(without_ipv6.sandbox().network.unwrap().ip, "10.0.0.7");
    std::fs::create_dir(inet6).unwrap();
    assert!(
        bench
            .after_a_real_answer("s", Running, Running, Omits)
            .await
            .1
            .from_runtime
    );
}

#[tokio::test(start_paused = true)]
async fn a_prefix_of_a_running_container_is_not_absent() {
    let bench = Bench::new("docker");
    bench.set("c123", Running, NO_SUCH_CONTAINER);
    assert_eq!(bench.status("c1").await.code(), Code::Unknown);
}

#[tokio::test(start_paused = true)]
async fn a_netns_failure_is_repaired_and_retried() {
    for failure in [NETNS_BUSY, NSENTER] {
        let bench = Bench::new("containerd");
        bench.set("s", Running, failure);
        let got = bench.status("s").await;
        assert!(got.from_runtime && got.code() == Code::Ok, "{got:?}");
        assert_eq!(bench.runtime().repaired, ["s"]);
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_repair_that_fails_or_hangs_the_state_comes_from_a_list() {
    for repairs in [USELESS, Hangs] {
        let bench = Bench::new("containerd");
        bench.runtime().repairs = repairs;
        let (real, got) = bench
            .after_a_real_answer("s1", Running, Running, NETNS_BUSY)
            .await;
        assert_eq!(got.sandbox(), real.sandbox());

        let (real, got) = bench
            .after_a_real_answer("s2", Running, Ended, NETNS_BUSY)
            .await;
        assert_eq!(
            got.sandbox(),
            cri::PodSandboxStatus {
                state: 1,
                ..real.sandbox()
            }
        );
        assert!(keeps_future_field(&got));

        bench.set("s3", Ended, NETNS_BUSY);
        let expected = cri::PodSandboxStatus {
            network: None,
            linux: None,
            ..bench.runtime().sandbox("s3", Ended)
        };
        assert_eq!(bench.status("s3").await.sandbox(), expected);

        bench.set("s4", Running, NETNS_BUSY);
        assert_ne!(
            bench.status("s4").await.code(),
            Code::Ok,
            "a list has no address to report"
        );
        assert_ne!(
            bench
                .after_a_real_answer("s5", Starting, Running, NETNS_BUSY)
                .await
                .1
                .code(),
            Code::Ok
        );
    }
}

#[tokio::test(start_paused = true)]
async fn docker_gets_back_only_an_address_that_the_sandbox_still_has() {
    let bench = Bench::new("docker");
    bench.add_process(10, "s1", Netns::WithAddresses);
    bench.add_process(11, "docker-s2.scope", Netns::WithAddresses);
    bench.add_process(12, "s3", Netns::RoutesOnly);
    bench.add_process(13, "s44", Netns::WithAddresses);
    for id in ["s1", "s2"] {
        let (real, got) = bench.after_a_real_answer(id, Running, Running, Omits).await;
        assert_eq!(got.sandbox(), real.sandbox());
        assert_eq!(bench.status(id).await.sandbox(), real.sandbox());
        assert!(keeps_future_field(&got));
    }
    for id in ["s3", "s4"] {
        let (_, got) = bench.after_a_real_answer(id, Running, Running, Omits).await;
        assert!(got.from_runtime, "{id}");
        bench.set(id, Running, Hangs);
        assert_eq!(
            bench.status(id).await.code(),
            Code::Unavailable,
            "the address stays gone"
        );
    }

    let bench = Bench::new("containerd");
    bench.add_process(10, "s1", Netns::WithAddresses);
    assert!(
        bench
            .after_a_real_answer("s1", Running, Running, Omits)
            .await
            .1
            .from_runtime
    );
}

#[tokio::test(start_paused = true)]
async fn docker_is_asked_once_about_a_stopped_sandbox() {
    let bench = Bench::new("docker");
    let (real, got) = bench.after_a_real_answer("s", Ended, Ended, NSENTER).await;
    assert_eq!(got.sandbox(), real.sandbox());
    assert_eq!(bench.runtime().count(Method::PodSandboxStatus), 1);
    for phase in [Running, Gone] {
        assert!(
            bench
                .after_a_real_answer("s", Ended, phase, Answers)
                .await
                .1
                .from_runtime,
            "{phase:?}"
        );
    }
    assert!(
        Bench::new("cri-o")
            .after_a_real_answer("s", Ended, Ended, Answers)
            .await
            .1
            .from_runtime
    );
}

#[tokio::test(start_paused = true)]
async fn a_hang_gets_the_last_reply_while_the_list_agrees() {
    let bench = Bench::new("containerd");
    let (real, got) = bench
        .after_a_real_answer("c", Running, Running, Hangs)
        .await;
    assert_eq!(
        (got.result.unwrap(), got.took),
        (real.result.unwrap(), TIMEOUT)
    );
    let again = bench.status("c").await;
    assert_eq!((again.code(), again.took), (Code::Ok, Duration::ZERO));
    for phase in [Ended, Gone] {
        bench.set("c", phase, Hangs);
        assert_eq!(bench.status("c").await.code(), Code::Unavailable);
    }
    assert_eq!(bench.runtime().count(Method::ContainerStatus), 2);

    let (real, got) = bench
        .after_a_real_answer("s", Running, Running, Hangs)
        .await;
    let lasting = cri::PodSandboxStatusResponse {
        status: Some(real.sandbox()),
        ..Default::default()
    };
    assert_eq!(got.decode::<cri::PodSandboxStatusResponse>(), lasting);
}

#[tokio::test(start_paused = true)]
async fn callers_at_once_share_one_hung_probe() {
    let bench = Bench::new("containerd");
    bench.set("c", Running, Hangs);
    for got in join_all((0..10).map(|_| bench.status("c"))).await {
        assert_eq!((got.code(), got.took), (Code::Unavailable, TIMEOUT));
    }
    assert_eq!(bench.runtime().count(Method::ContainerStatus), 1);
}

#[tokio::test(start_paused = true)]
async fn a_late_answer_is_learned() {
    let bench = Bench::new("containerd");
    bench.set("c", Ended, Slow(TIMEOUT * 2));
    assert_eq!(bench.status("c").await.code(), Code::Unavailable);
    sleep(TIMEOUT * 2).await;
    assert_eq!(
        bench.status("c").await.container().exit_code,
        model::EXIT_CODE
    );
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_is_never_answered_is_replaced_without_another_full_wait() {
    let bench = Bench::new("containerd");
    bench
        .after_a_real_answer("c", Running, Running, Hangs)
        .await;
    sleep(Duration::from_secs(120)).await;
    assert_eq!(bench.status("c").await.took, TIMEOUT / 12);
    sleep(Duration::from_secs(120)).await;
    bench.set("c", Ended, Answers);
    assert!(bench.status("c").await.from_runtime);
    sleep(Duration::from_secs(120)).await;
    assert!(bench.layer.probes.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_relist_of_a_full_node_that_hangs_ends_before_the_kubelet_calls_it_unhealthy() {
    let bench = Bench::new("containerd");
    let started = Instant::now();
    for (index, id) in (0..110)
        .flat_map(|pod| ["s", "ca", "cb"].map(|kind| format!("{kind}{pod:03}")))
        .enumerate()
    {
        assert_eq!(
            bench
                .after_a_real_answer(&id, Running, Running, Hangs)
                .await
                .1
                .code(),
            Code::Ok
        );
        assert!(index >= 40 || started.elapsed() < Duration::from_secs(15));
    }
    assert!(
        started.elapsed() < Duration::from_secs(90),
        "{:?}",
        started.elapsed()
    );

    sleep(TIMEOUT * 10).await;
    bench.set("snew", Running, Slow(TIMEOUT / 2));
    assert!(
        bench.status("snew").await.from_runtime,
        "old hangs do not shorten a new pod's wait"
    );
}

#[tokio::test(start_paused = true)]
async fn a_verbose_request_waits() {
    let bench = Bench::new("containerd");
    bench
        .after_a_real_answer("s", Running, Running, Slow(TIMEOUT * 10))
        .await;
    let got = bench.status_with("s", true).await;
    assert_eq!((got.from_runtime, got.took), (true, TIMEOUT * 10));
}

#[tokio::test(start_paused = true)]
async fn observe_amends_nothing_and_the_mode_can_change() {
    let bench = Bench::new("docker");
    bench.add_process(10, "s", Netns::WithAddresses);
    bench.set_mode(Mode::Observe);
    for (phase, behaviour) in [
        (Gone, NO_SUCH_CONTAINER),
        (Ended, NETNS_BUSY),
        (Running, Omits),
        (Running, Slow(TIMEOUT * 2)),
    ] {
        assert!(
            bench
                .after_a_real_answer("s", Running, phase, behaviour)
                .await
                .1
                .from_runtime,
            "{behaviour:?}"
        );
    }
    assert_eq!(bench.runtime().calls, [Method::PodSandboxStatus; 8]);
    assert!(bench.runtime().repaired.is_empty());

    bench.set_mode(Mode::Repair);
    bench.set("s", Running, Hangs);
    assert_eq!(bench.status("s").await.code(), Code::Ok);
}
