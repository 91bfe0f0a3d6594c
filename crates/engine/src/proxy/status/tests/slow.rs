//! A slow runtime is waited for, and a hung ID beside it still is not.

use futures_util::future::join_all;
use tokio::time::sleep;

use super::Behaviour::*;
use super::Phase::*;
use super::*;

const DELAYS: [Duration; 3] = [seconds(4), seconds(10), seconds(30)];

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Asks every second, as the kubelet does, until the answer is this code.
async fn retry(bench: &Bench, id: &str, code: Code) {
    let until = async {
        while bench.status(id).await.code() != code {
            sleep(seconds(1)).await;
        }
    };
    tokio::time::timeout(seconds(600), until)
        .await
        .expect("an answer in the end");
}

#[track_caller]
fn assert_as_on_a_stock_node(got: &Got, delay: Duration) {
    assert_eq!((got.from_runtime, got.took), (true, delay), "{got:?}");
}

#[tokio::test(start_paused = true)]
async fn when_lists_are_slow_too_no_status_fails_and_one_list_is_added() {
    for (name, delay) in ["containerd", "docker"]
        .into_iter()
        .flat_map(|name| DELAYS.map(|delay| (name, delay)))
    {
        let bench = Bench::new(name);
        bench.runtime().lists = Slow(delay);
        for id in ["s1", "c1", "s2", "c2", "s1"] {
            bench.set(id, Running, Slow(delay));
            assert_as_on_a_stock_node(&bench.status(id).await, delay);
        }
        assert_eq!(bench.runtime().calls.len(), 6);
    }
}

#[tokio::test(start_paused = true)]
async fn a_runtime_that_turns_slow_or_flaps_fails_no_status() {
    let bench = Bench::new("containerd");
    for (round, delay) in [0, 4, 0, 0, 30, 1, 10, 0, 40]
        .map(seconds)
        .into_iter()
        .enumerate()
    {
        bench.runtime().lists = Slow(delay);
        for id in (0..10).map(|number| format!("c{number}")) {
            bench.set(&id, [Running, Ended][round % 2], Slow(delay));
            assert_as_on_a_stock_node(&bench.status(&id).await, delay);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_list_of_the_kubelets_counts_for_a_while_though_the_next_is_quick() {
    for (later, is_waited_for) in [(seconds(5), true), (seconds(60), false)] {
        let bench = Bench::new("containerd");
        for lists in [Answers, Slow(seconds(4)), Answers] {
            bench.runtime().lists = lists;
            bench.call(Method::ListContainers, ()).await;
        }
        sleep(later).await;
        bench.set("c", Running, Slow(seconds(10)));
        assert_eq!(bench.status("c").await.from_runtime, is_waited_for);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_that_is_only_half_as_slow_still_counts() {
    let bench = Bench::new("containerd");
    bench.runtime().lists = Slow(seconds(5));
    bench.set("c", Running, Slow(seconds(10)));
    assert_as_on_a_stock_node(&bench.status("c").await, seconds(10));
}

#[tokio::test(start_paused = true)]
async fn when_lists_are_quick_one_late_answer_earns_every_id_the_wait() {
    for delay in DELAYS {
        let bench = Bench::new("containerd");
        bench.set("s", Running, Slow(delay));
        retry(&bench, "s", Code::Ok).await;
        for (id, phase) in [
            ("c1", Starting),
            ("c1", Running),
            ("c2", Ended),
            ("s", Ended),
        ] {
            bench.set(id, phase, Slow(delay));
            assert_as_on_a_stock_node(&bench.status(id).await, delay);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn one_slow_id_is_waited_for_among_quick_and_hung_ones() {
    for delay in DELAYS {
        let bench = Bench::new("containerd");
        bench.set("cslow", Running, Slow(delay));
        retry(&bench, "cslow", Code::Ok).await;
        for behaviour in [Answers, Hangs] {
            for id in (10..30).map(|number| format!("c{number}")) {
                bench.set(&id, Running, behaviour);
                assert!(bench.status(&id).await.took <= TIMEOUT);
            }
        }
        bench.set("cslow", Ended, Slow(delay));
        assert_as_on_a_stock_node(&bench.status("cslow").await, delay);
    }
}

#[tokio::test(start_paused = true)]
async fn a_very_late_answer_that_cannot_be_given_again_gets_through() {
    let bench = Bench::new("containerd");
    bench.set("c", Running, Late(seconds(100), Code::NotFound, "gone"));
    retry(&bench, "c", Code::NotFound).await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_failure_is_still_amended() {
    let bench = Bench::new("docker");
    bench.runtime().lists = Slow(seconds(10));
    bench.set(
        "c",
        Gone,
        Late(seconds(10), Code::Unknown, "Error: No such container: c"),
    );
    assert_eq!(bench.status("c").await.code(), Code::NotFound);
}

#[tokio::test(start_paused = true)]
async fn callers_at_once_do_not_queue_for_a_slow_answer() {
    let bench = Bench::new("containerd");
    bench.set("c", Running, Slow(seconds(2)));
    for most in [seconds(4), seconds(2)] {
        for got in join_all((0..5).map(|_| bench.status("c"))).await {
            assert!(got.from_runtime && got.took <= most, "{got:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn slow_lists_hold_up_one_status_of_a_stopped_docker_sandbox() {
    let bench = Bench::new("docker");
    bench.runtime().lists = Slow(seconds(30));
    bench.after_a_real_answer("s", Ended, Ended, Answers).await;
    assert_as_on_a_stock_node(&bench.status("s").await, Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_full_node_that_was_slow_and_then_hangs_stays_healthy() {
    let bench = Bench::new("containerd");
    let ids: Vec<_> = (0..330).map(|number| format!("c{number:03}")).collect();
    bench.runtime().lists = Slow(seconds(30));
    for id in ids.iter().chain(&ids) {
        bench.set(id, Running, Slow(seconds(30)));
        bench.status(id).await;
    }
    bench.runtime().lists = Answers;
    for _ in 0..3 {
        let started = Instant::now();
        for id in &ids {
            bench.set(id, Running, Hangs);
            assert_eq!(bench.status(id).await.code(), Code::Ok);
        }
        assert!(started.elapsed() < seconds(180), "{:?}", started.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_failure_or_a_slowness_that_has_passed_earns_no_wait() {
    let bench = Bench::new("containerd");
    bench.set(
        "c1",
        Running,
        Late(seconds(30), Code::Unavailable, "it crashed"),
    );
    bench.status("c1").await;
    sleep(seconds(60)).await;
    bench.set("c1", Running, Hangs);
    assert_eq!(bench.status("c1").await.took, TIMEOUT);

    bench.set("c2", Running, Slow(seconds(30)));
    retry(&bench, "c2", Code::Ok).await;
    sleep(seconds(60)).await;
    bench.set("c2", Running, Answers);
    for _ in 0..10 {
        bench.status("c2").await;
    }
    bench.set("c2", Running, Hangs);
    assert_eq!(bench.status("c2").await.took, TIMEOUT);
}
