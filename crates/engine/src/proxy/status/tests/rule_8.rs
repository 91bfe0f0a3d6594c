//! Whatever the runtime does, the layer invents no status.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use super::Behaviour::*;
use super::Phase::*;
use super::*;

/// Only the first has its address in its namespace.
const IDS: [&str; 5] = ["s1", "s2", "shost", "c1", "c2"];

#[derive(Clone, Debug)]
enum Step {
    Status(&'static str, bool),
    Stop(&'static str),
    Becomes(&'static str, Phase),
    Behaves(&'static str, Behaviour),
    Lists(Behaviour),
    Repairs(Behaviour),
    Relist,
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let id = || select(&IDS[..]);
    let behaviour = || {
        let down = Fails(Code::Unavailable, "down");
        let late = Fails(Code::DeadlineExceeded, "late");
        let lost = Fails(Code::NotFound, "task not found");
        let slow = [Slow(TIMEOUT / 3), Slow(TIMEOUT * 4)];
        select(vec![
            Answers,
            Answers,
            Omits,
            Omits,
            slow[0],
            slow[1],
            Hangs,
            NO_SUCH_CONTAINER,
            NETNS_BUSY,
            NSENTER,
            down,
            late,
            lost,
        ])
    };
    prop_oneof![
        10 => (id(), prop::bool::weighted(0.1)).prop_map(|(id, verbose)| Step::Status(id, verbose)),
        1 => id().prop_map(Step::Stop),
        3 => (id(), select(vec![Starting, Running, Running, Unknown, Ended, Gone])).prop_map(|(id, it)| Step::Becomes(id, it)),
        5 => (id(), behaviour()).prop_map(|(id, it)| Step::Behaves(id, it)),
        1 => prop_oneof![Just(Answers), behaviour()].prop_map(Step::Lists),
        1 => behaviour().prop_map(Step::Repairs),
        1 => Just(Step::Relist),
        1 => (0..150_u64).prop_map(Step::Wait),
    ]
}

/// Judges an answer of the proxy's own against the truth.
fn judge(bench: &Bench, id: &str, is_stop: bool, said: Behaviour, got: &Got) {
    let runtime = bench.runtime();
    let phase = runtime.items[id].0;
    let is_sandbox = id.starts_with('s');
    let running = if is_sandbox {
        phase < Ended
    } else {
        matches!(phase, Running | Unknown)
    };
    match got.code() {
        Code::Unavailable => assert!(!is_stop),
        Code::NotFound => assert!(!is_stop && !running && said == NO_SUCH_CONTAINER),
        Code::Ok if is_stop => assert!(!running && said == NO_SUCH_CONTAINER),
        Code::Ok if is_sandbox => {
            let mut status = got.sandbox();
            let truth = runtime.sandbox(id, phase);
            assert_ne!(phase, Gone);
            if running {
                // It may have lost its address unseen, but must never be reported without one.
                assert_eq!(status, runtime.sandbox(id, Running));
            }
            status.network = truth.network.clone();
            status.linux = truth.linux.clone();
            assert_eq!(status, truth);
        }
        Code::Ok => {
            assert_ne!(phase, Gone);
            assert_eq!(got.container(), runtime.container(id, phase));
        }
        code => panic!("the proxy made up {code:?}"),
    }
}

async fn play(bench: Bench, mode: Mode, steps: Vec<Step>) {
    bench.set_mode(mode);
    bench.add_process(10, "s1", Netns::WithAddresses);
    bench.add_process(11, "s2", Netns::RoutesOnly);
    IDS.iter().for_each(|id| bench.set(id, Running, Answers));
    let give_up = Duration::from_secs(120);
    let mut was_slow = false;
    for step in steps {
        let (id, is_stop, may_wait) = match step {
            Step::Status(id, verbose) => (id, false, verbose || mode == Mode::Observe),
            Step::Stop(id) => (id, true, true),
            other => {
                match other {
                    Step::Becomes(id, phase) => {
                        bench.runtime().items.get_mut(id).unwrap().0 = phase
                    }
                    Step::Behaves(id, behaviour) => {
                        bench.runtime().items.get_mut(id).unwrap().1 = behaviour
                    }
                    Step::Lists(behaviour) => bench.runtime().lists = behaviour,
                    Step::Repairs(behaviour) => bench.runtime().repairs = behaviour,
                    Step::Wait(seconds) => tokio::time::sleep(Duration::from_secs(seconds)).await,
                    _ => {
                        was_slow |= bench.runtime().lists == Slow(TIMEOUT * 4);
                        for method in [Method::ListPodSandbox, Method::StreamContainers] {
                            let list = tokio::time::timeout(give_up, bench.call(method, ())).await;
                            assert!(list.map_or(true, |list| list.from_runtime));
                        }
                    }
                }
                continue;
            }
        };
        let said = bench.runtime().items[id].1;
        was_slow |= said == Slow(TIMEOUT * 4);
        let lists_are_quick = [Answers, Omits, Slow(TIMEOUT / 3)].contains(&bench.runtime().lists);
        let stop = if id.starts_with('s') {
            Method::StopPodSandbox
        } else {
            Method::StopContainer
        };
        let call = async {
            if is_stop {
                bench.end(stop, id).await
            } else {
                bench
                    .status_with(id, may_wait && mode != Mode::Observe)
                    .await
            }
        };
        let Ok(got) = tokio::time::timeout(give_up, call).await else {
            assert!(may_wait);
            continue;
        };
        // A list before the probe, the probe, and a list after it. Only a slow runtime is waited for longer.
        assert!(
            may_wait || was_slow || !lists_are_quick || got.took <= TIMEOUT * 3,
            "{got:?}"
        );
        if !got.from_runtime {
            assert_ne!(mode, Mode::Observe);
            judge(&bench, id, is_stop, said, &got);
        }
    }
    assert!(bench.runtime().most_probes <= 1);
}

#[test]
fn no_behaviour_of_the_runtime_makes_the_layer_invent_a_status() {
    let metrics = Metrics::default();
    let modes = select(vec![Mode::Observe, Mode::Repair, Mode::Repair, Mode::Force]);
    let cases = (
        select(vec!["docker", "containerd"]),
        modes,
        vec(step(), 0..120),
    );
    let outcome = TestRunner::new(proptest::test_runner::Config::with_cases(500)).run(
        &cases,
        |(name, mode, steps)| {
            let clock = tokio::runtime::Builder::new_current_thread()
                .enable_time()
                .start_paused(true)
                .build()
                .unwrap();
            clock.block_on(play(Bench::counting(name, metrics.clone()), mode, steps));
            Ok(())
        },
    );
    outcome.unwrap();
    for reason in [
        "no_such_container",
        "netns",
        "lost_address",
        "stopped",
        "hung",
        "hung_unanswered",
    ] {
        assert!(
            metrics.render().contains(&format!("reason=\"{reason}\"")),
            "no case reached {reason}"
        );
    }
}
