//! The memory's bound, and how it follows the runtime's lists.

use proptest::collection::vec;
use proptest::prelude::*;

use super::Behaviour::*;
use super::Phase::*;
use super::*;
use crate::proxy::status::listing::IdScanner;
use crate::proxy::status::memory::{BUDGET, Kind, LIST_INTERVAL, Subject};

fn remembers(bench: &Bench, id: &str) -> bool {
    let kind = if id.starts_with('s') {
        Kind::Sandbox
    } else {
        Kind::Container
    };
    bench
        .layer
        .memory
        .reply(&Subject {
            kind,
            id: id.into(),
        })
        .is_some()
}

fn list(id: &str) -> cri::ListPodSandboxRequest {
    cri::ListPodSandboxRequest {
        filter: Some(cri::PodSandboxFilter {
            id: id.into(),
            ..Default::default()
        }),
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_whole_list_drops_what_it_lacks() {
    use Method::*;
    for (method, kind, other) in [
        (ListPodSandbox, "s", "c"),
        (StreamPodSandboxes, "s", "c"),
        (ListContainers, "c", "s"),
        (StreamContainers, "c", "s"),
    ] {
        let bench = Bench::new("cri-o");
        let ids = [
            format!("{kind}1"),
            format!("{kind}2"),
            format!("{kind}3"),
            other.into(),
        ];
        for id in &ids {
            bench
                .after_a_real_answer(id, Running, Running, Answers)
                .await;
        }
        bench.set(&ids[1], Gone, Answers);
        bench.call(method, list(&ids[0])).await;
        bench.runtime().lists = Fails(Code::Unavailable, "down");
        bench.call(method, list("")).await;
        assert!(ids.iter().all(|id| remembers(&bench, id)), "{method:?}");

        bench.runtime().lists = Answers;
        bench.call(method, list("")).await;
        assert_eq!(
            ids.map(|id| remembers(&bench, &id)),
            [true, false, true, true],
            "{method:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn lists_are_read_only_now_and_then() {
    let bench = Bench::new("containerd");
    bench
        .after_a_real_answer("c", Running, Running, Answers)
        .await;
    bench.call(Method::ListContainers, ()).await;
    bench.set("c", Gone, Answers);
    for is_remembered in [true, false] {
        bench.call(Method::ListContainers, ()).await;
        assert_eq!(remembers(&bench, "c"), is_remembered);
        tokio::time::sleep(LIST_INTERVAL).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_does_not_drop_what_began_after_it() {
    let bench = Bench::new("containerd");
    bench.runtime().lists = Slow(TIMEOUT);
    tokio::join!(bench.call(Method::ListContainers, ()), async {
        tokio::time::sleep(TIMEOUT / 2).await;
        bench
            .after_a_real_answer("c", Running, Running, Answers)
            .await
    });
    assert!(remembers(&bench, "c"));
}

#[tokio::test(start_paused = true)]
async fn the_oldest_replies_go_when_the_budget_is_spent() {
    let bench = Bench::new("containerd");
    bench.runtime().annotation = "x".repeat(200_000);
    for index in 0..200 {
        let id = format!("c{index:03}");
        bench.set(&id, Running, Answers);
        bench.status(&id).await;
        assert!(bench.layer.memory.size() <= BUDGET);
    }
    assert!(!remembers(&bench, "c000") && remembers(&bench, "c199"));

    bench.runtime().items.clear();
    bench.call(Method::ListContainers, ()).await;
    assert_eq!(bench.layer.memory.size(), 0);
}

fn skim(bytes: &[u8], chunk: usize) -> (Vec<String>, bool) {
    let mut scanner = IdScanner::default();
    let mut ids = vec![];
    bytes
        .chunks(chunk)
        .for_each(|chunk| scanner.feed(chunk, |id| ids.push(id.to_owned())));
    (ids, scanner.read_all())
}

proptest! {
    #![proptest_config(proptest::test_runner::Config::with_cases(256))]

    #[test]
    fn every_id_is_found_however_the_list_is_cut(
        messages in vec(vec(("[0-9a-f]{1,64}", 0..400_usize), 0..5), 0..4),
        chunk in 1..600_usize,
    ) {
        let entry = |(id, size): &(String, usize)| {
            cri::Container { id: id.clone(), image_ref: "x".repeat(*size), ..Default::default() }
        };
        let framed = |entries: &Vec<_>| {
            grpc::frame(&cri::ListContainersResponse { containers: entries.iter().map(entry).collect() }.encode_to_vec())
        };
        let bytes = messages.iter().map(framed).collect::<Vec<_>>().concat();
        prop_assert_eq!(skim(&bytes, chunk), (messages.concat().into_iter().map(|(id, _)| id).collect(), true));
        if let Some((_, cut_short)) = bytes.split_last() {
            prop_assert!(!skim(cut_short, chunk).1);
            prop_assert!(!skim(&[&[1], &bytes[1..]].concat(), chunk).1, "a compressed list cannot be read");
        }
    }

    #[test]
    fn any_bytes_read_the_same_however_they_are_cut(
        bytes in vec(prop_oneof![Just(0), Just(0x0a), 0..20_u8, any::<u8>()], 0..300),
        chunk in 1..20_usize,
    ) {
        let framed = grpc::frame(&bytes);
        prop_assert_eq!(skim(&framed, chunk), skim(&framed, framed.len()));
    }
}
