//! A client that makes many calls and reads nothing holds up only itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use bytes::Bytes;
use futures_util::future::join_all;
use k8s_cri::v1::ContainerStatusRequest;
use prost::Message;
use tonic::Code;

use crate::support::raw::*;
use crate::support::*;

const STREAMS: u32 = 400;
const REPLY_SIZE: usize = 1 << 20;

fn status_request(id: impl ToString) -> Bytes {
    frame(
        &ContainerStatusRequest {
            container_id: id.to_string(),
            verbose: false,
        }
        .encode_to_vec(),
    )
}

/// It answers every call with a large reply, and counts the calls of a [`RawClient`].
fn large_replies(socket: &std::path::Path) -> (Runtime, Bytes, Arc<AtomicU32>) {
    let reply = frame(&vec![1; REPLY_SIZE]);
    let answered = Arc::new(AtomicU32::new(0));
    let runtime = Runtime::start(socket, {
        let reply = reply.clone();
        let answered = answered.clone();
        move |call| {
            answered.fetch_add(call.head.headers.contains_key("x-a").into(), SeqCst);
            call.ok_with_body(reply.clone());
            std::future::ready(())
        }
    });
    (runtime, reply, answered)
}

/// The proxy streams a list, and buffers a status. It would abort if it held all 400 MiB of either.
#[tokio::test]
async fn a_client_that_stops_reading_leaves_memory_for_the_others() {
    for method in ["ListContainers", "ContainerStatus"] {
        let proxy = Binary::start("--data=268435456").await;
        let (_runtime, reply, answered) = large_replies(&proxy.runtime_socket());
        let path = format!("{RUNTIME}/{method}");
        let mut stalled = RawClient::connect(&proxy.socket(), "localhost").await;
        for number in 0..STREAMS {
            stalled
                .send_call(2 * number + 1, &path, &status_request(number))
                .await;
        }
        until(async || answered.load(SeqCst) == STREAMS).await;

        // The proxy serves its sockets alike, so it has time to read as much for the stalled client as for this one.
        let other = Caller::connect(&proxy.socket()).await;
        for number in 0..STREAMS {
            assert!(
                other.call(&path, status_request(number)).await.body == reply,
                "{method}"
            );
        }
    }
}

/// Other clients may be waiting for the same status, so it must not queue behind the lists.
#[tokio::test]
async fn unread_lists_hold_up_no_status_and_arrive_whole_when_the_client_reads_again() {
    let proxy = Proxy::start();
    let (_runtime, reply, _) = large_replies(&proxy.runtime_socket);
    let caller = Caller::connect(&proxy.socket).await;
    let lists: Vec<_> = (0..64)
        .map(|_| caller.send(&format!("{RUNTIME}/ListContainers"), frame(b"")))
        .collect();
    for number in 0..64 {
        assert!(
            caller
                .call(
                    &format!("{RUNTIME}/ContainerStatus"),
                    status_request(number)
                )
                .await
                .body
                == reply
        );
    }
    assert!(
        join_all(lists.into_iter().map(Answer::read))
            .await
            .iter()
            .all(|answer| answer.body == reply)
    );
}

#[tokio::test]
async fn a_call_over_the_buffer_budget_fails_until_the_client_reads_again() {
    let proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let caller = Caller::connect(&proxy.socket).await;
    let path = format!("{RUNTIME}/ContainerStatus");
    let reply = frame(&vec![1; 15 << 20]);
    let mut status = async |id| {
        let response = caller.send(&path, status_request(id));
        soon(calls.recv())
            .await
            .unwrap()
            .ok_with_body(reply.clone());
        soon(response).await.unwrap()
    };
    let unread = [status("a").await, status("b").await];
    let refused = Answer::finish(status("c").await).await;
    assert_eq!(
        (refused.status().code(), refused.body.len()),
        (Code::ResourceExhausted, 0)
    );
    // A request that no layer could inspect never reaches the runtime, which would not answer here.
    assert_eq!(
        caller.call(&path, reply.clone()).await.status().code(),
        Code::ResourceExhausted
    );

    for response in unread {
        assert!(Answer::finish(response).await.body == reply);
    }
    assert!(Answer::finish(status("c").await).await.body == reply);
}
