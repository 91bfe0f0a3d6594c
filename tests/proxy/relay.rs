//! Every call passes as it came, whatever the runtime or the caller does.

use std::future::{poll_fn, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::Reason;
use k8s_cri::v1::image_service_client::ImageServiceClient;
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;
use k8s_cri::v1::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::{Code, Status};

use crate::support::*;

#[tokio::test]
async fn both_services_answer_a_typed_client() {
    let proxy = Proxy::start();
    let _runtime = proxy.runtime(async |mut call| match call.head.uri.path() {
        "/runtime.v1.RuntimeService/Version" => call.ok(VersionResponse {
            runtime_name: "a".into(),
            ..Default::default()
        }),
        "/runtime.v1.ImageService/PullImage" => {
            let image_ref = call
                .request::<PullImageRequest>()
                .await
                .image
                .unwrap()
                .image;
            call.ok(PullImageResponse { image_ref });
        }
        _ => call.fail(Code::Unimplemented, "no"),
    });
    let mut runtime = RuntimeServiceClient::new(proxy.channel());
    assert_eq!(
        runtime
            .version(VersionRequest::default())
            .await
            .unwrap()
            .get_ref()
            .runtime_name,
        "a"
    );
    assert_eq!(
        runtime
            .runtime_config(RuntimeConfigRequest {})
            .await
            .unwrap_err()
            .code(),
        Code::Unimplemented
    );
    let pull = PullImageRequest {
        image: Some(ImageSpec {
            image: "b".into(),
            ..Default::default()
        }),
        ..Default::default()
    };
    assert_eq!(
        ImageServiceClient::new(proxy.channel())
            .pull_image(pull)
            .await
            .unwrap()
            .get_ref()
            .image_ref,
        "b"
    );
}

#[tokio::test]
async fn an_unknown_method_keeps_its_metadata_and_deadline() {
    let proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let headers = [
        ("grpc-timeout", "119999m"),
        ("x-a", "1"),
        ("x-a", "2"),
        ("x-bin", "AAEC"),
        ("te", "trailers"),
    ];
    let (response, mut stream) = Caller::connect(&proxy.socket)
        .await
        .open("/some.New/Thing", &headers);
    stream.send_data(frame(b"\xff\xfe"), true).unwrap();

    let call = soon(calls.recv()).await.unwrap();
    assert_eq!(call.head.uri, "http://localhost/some.New/Thing");
    let seen: Vec<_> = call
        .head
        .headers
        .iter()
        .map(|(name, value)| (name.as_str(), value.to_str().unwrap()))
        .collect();
    assert_eq!(
        seen,
        [&[("content-type", "application/grpc")], &headers[..]].concat()
    );
    call.echo().await;

    let answer = Answer::read(response).await;
    assert_eq!(answer.body, frame(b"\xff\xfe"));
    assert_eq!(
        (answer.headers.len(), answer.headers["x-header"].as_bytes()),
        (2, &b"h"[..])
    );
    assert_eq!(answer.trailers.unwrap()["x-trailer"], "t");
}

#[tokio::test]
async fn an_error_keeps_its_details_and_its_shape() {
    let proxy = Proxy::start();
    let text = "é%\n".repeat(10_000);
    let status = Status::with_details(Code::Aborted, &text, Bytes::from_static(b"\0\x01"));
    let _runtime =
        proxy.runtime(move |call| ready(status.clone()).map(|status| call.fail_with(status)));
    let caller = Caller::connect(&proxy.socket).await;
    for method in ["ExecSync", "ContainerStatus"] {
        let answer = caller
            .call(&format!("{RUNTIME}/{method}"), frame(b"\x0a\x01a"))
            .await;
        let status = answer.status();
        assert_eq!(
            (status.code(), status.message(), status.details()),
            (Code::Aborted, &*text, &b"\0\x01"[..])
        );
        assert!(answer.trailers.is_none(), "it was one header block");
    }
}

#[tokio::test]
async fn large_compressed_and_undecodable_messages_pass_even_where_the_proxy_inspects() {
    let proxy = Proxy::start();
    let _runtime = proxy.runtime(Exchange::echo);
    let caller = Caller::connect(&proxy.socket).await;
    let large = frame(&(0..=250).collect::<Vec<u8>>().repeat(80_000));
    for body in [
        large,
        Bytes::from_static(b"\x01\0\0\0\x02gz"),
        frame(b"\x0a\xff"),
        frame(b"").repeat(2).into(),
        Bytes::new(),
    ] {
        for method in ["CreateContainer", "ContainerStatus", "ListContainers"] {
            let answer = caller
                .call(&format!("{RUNTIME}/{method}"), body.clone())
                .await;
            assert!(
                answer.body == body && answer.status().code() == Code::Ok,
                "{method}, {} bytes",
                body.len()
            );
        }
    }
}

#[tokio::test]
async fn a_status_too_large_to_inspect_still_arrives() {
    let proxy = Proxy::start();
    let large = frame(&vec![1; 17 << 20]);
    let reply = large.clone();
    let _runtime =
        proxy.runtime(move |call| ready(reply.clone()).map(|reply| call.ok_with_body(reply)));
    let answer = Caller::connect(&proxy.socket)
        .await
        .call(&format!("{RUNTIME}/ContainerStatus"), frame(b"\x0a\x01a"))
        .await;
    assert!(answer.body == large && answer.status().code() == Code::Ok);
}

#[tokio::test]
async fn streams_flow_both_ways_without_waiting_for_their_end() {
    let proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let (response, mut up) = Caller::connect(&proxy.socket)
        .await
        .open("/some.New/Chat", &[]);
    let mut call = soon(calls.recv()).await.unwrap();
    let mut down = call.begin();
    let mut replies = soon(response).await.unwrap().into_body();
    for message in [frame(b"one"), frame(b"two")] {
        up.send_data(message.clone(), false).unwrap();
        down.send_data(soon(call.body.data()).await.unwrap().unwrap(), false)
            .unwrap();
        assert_eq!(soon(replies.data()).await.unwrap().unwrap(), message);
    }
    up.send_reset(Reason::CANCEL);
    assert_eq!(
        soon(poll_fn(|cx| down.poll_reset(cx))).await.unwrap(),
        Reason::CANCEL
    );
}

#[tokio::test]
async fn a_cancellation_reaches_the_runtime_and_a_reset_the_caller() {
    let proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let caller = Caller::connect(&proxy.socket).await;
    for method in [
        "ExecSync",
        "ContainerStatus",
        "StopContainer",
        "ListContainers",
    ] {
        let send = || caller.send(&format!("{RUNTIME}/{method}"), frame(b"\x0a\x01a"));
        let response = send();
        let call = soon(calls.recv()).await.unwrap();
        drop(response);
        assert_eq!(soon(call.hang()).await, Some(Reason::CANCEL), "{method}");

        let response = send();
        soon(calls.recv())
            .await
            .unwrap()
            .respond
            .send_reset(Reason::ENHANCE_YOUR_CALM);
        assert_eq!(
            soon(response).await.unwrap_err().reason(),
            Some(Reason::ENHANCE_YOUR_CALM),
            "{method}"
        );
    }
}

#[tokio::test]
async fn a_thousand_hung_calls_hold_up_no_other_and_can_all_be_cancelled_at_once() {
    let proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let caller = Caller::connect(&proxy.socket).await;
    let responses: Vec<_> = (0..1000)
        .map(|_| caller.send(&format!("{RUNTIME}/ExecSync"), frame(b"")))
        .collect();
    let mut hung = vec![];
    while hung.len() < 1000 {
        hung.push(soon(calls.recv()).await.unwrap());
    }
    let mut status_passes = async || {
        let response = caller.send(&format!("{RUNTIME}/Status"), frame(b""));
        soon(calls.recv()).await.unwrap().ok(());
        assert_eq!(Answer::read(response).await.status().code(), Code::Ok);
    };
    status_passes().await;
    drop(responses);
    for call in hung {
        assert_eq!(soon(call.hang()).await, Some(Reason::CANCEL));
    }
    status_passes().await;
}

#[tokio::test]
async fn a_slow_reader_of_events_slows_only_its_own_stream() {
    let proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let caller = Caller::connect(&proxy.socket).await;
    let response = caller.send(&format!("{RUNTIME}/GetContainerEvents"), frame(b""));
    let mut events = soon(calls.recv()).await.unwrap().begin();
    let event = frame(&[7; 95]);
    let mut sent = 0;
    loop {
        events.reserve_capacity(event.len());
        while events.capacity() < event.len()
            && tokio::time::timeout(
                Duration::from_millis(300),
                poll_fn(|cx| events.poll_capacity(cx)),
            )
            .await
            .is_ok()
        {}
        if events.capacity() < event.len() {
            break;
        }
        events.send_data(event.clone(), false).unwrap();
        sent += event.len();
        assert!(sent < 4 << 20, "the proxy buffers without bound");
    }

    let status = caller.send(&format!("{RUNTIME}/Status"), frame(b""));
    soon(calls.recv()).await.unwrap().ok(());
    assert_eq!(Answer::read(status).await.status().code(), Code::Ok);
    events.send_data(Bytes::new(), true).unwrap();
    assert!(Answer::read(response).await.body == event.repeat(sent / event.len()));
}

#[tokio::test]
async fn calls_get_unavailable_while_the_runtime_is_down_and_the_first_one_after_works() {
    let proxy = Proxy::start();
    let caller = Caller::connect(&proxy.socket).await;
    let path = format!("{RUNTIME}/ExecSync");
    for _ in 0..2 {
        until(async || {
            tokio::net::UnixStream::connect(&proxy.runtime_socket)
                .await
                .is_err()
        })
        .await;
        let status = caller.call(&path, frame(b"")).await.status();
        assert_eq!(status.code(), Code::Unavailable);
        assert!(
            status
                .message()
                .contains(proxy.runtime_socket.to_str().unwrap()),
            "{status}"
        );

        let (runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
        let waiting = caller.send(&path, frame(b""));
        let streaming = caller.send(&path, frame(b""));
        let _first = soon(calls.recv()).await.unwrap();
        let mut second = soon(calls.recv()).await.unwrap();
        let _stream = second.begin();
        let streaming = soon(streaming).await.unwrap();
        drop(runtime);
        assert_eq!(
            Answer::read(waiting).await.status().code(),
            Code::Unavailable
        );
        assert_eq!(
            Answer::finish(streaming).await.status().code(),
            Code::Unavailable
        );
    }
}

#[tokio::test]
async fn a_runtime_that_listens_but_never_speaks_is_unavailable() {
    let proxy = Proxy::start();
    let _silent = std::os::unix::net::UnixListener::bind(&proxy.runtime_socket).unwrap();
    let answer = Caller::connect(&proxy.socket)
        .await
        .call(&format!("{RUNTIME}/Status"), frame(b""))
        .await;
    assert_eq!(answer.status().code(), Code::Unavailable);
}

#[tokio::test]
async fn an_endpoint_that_later_points_at_the_proxy_does_not_loop() {
    let proxy = Proxy::start();
    std::os::unix::fs::symlink(&proxy.socket, &proxy.runtime_socket).unwrap();
    let status = Caller::connect(&proxy.socket)
        .await
        .call(&format!("{RUNTIME}/Status"), frame(b""))
        .await
        .status();
    assert!(
        status.message().contains("the proxy's own socket"),
        "{status}"
    );
}

#[tokio::test]
async fn oversized_headers_and_other_protocols_are_refused_alone() {
    let proxy = Proxy::start();
    let _runtime = proxy.runtime(Exchange::echo);
    let caller = Caller::connect(&proxy.socket).await;
    let (response, _stream) = caller.open("/a.B/C", &[("x-large", &"0".repeat(270 << 10))]);
    assert_eq!(soon(response).await.unwrap().status(), 431);

    let mut other = tokio::net::UnixStream::connect(&proxy.socket)
        .await
        .unwrap();
    other
        .write_all(b"GET /info HTTP/1.1\r\nHost: localhost\r\n\r\n")
        .await
        .unwrap();
    let _ = soon(other.read_to_end(&mut vec![])).await;
    assert_eq!(caller.call("/a.B/C", frame(b"x")).await.body, frame(b"x"));
}

#[tokio::test]
async fn each_client_has_a_connection_to_the_runtime_that_ends_with_it() {
    let proxy = Proxy::start();
    let runtime = tokio::net::UnixListener::bind(&proxy.runtime_socket).unwrap();
    let mut pairs = Vec::new();
    for _ in 0..2 {
        let response = Caller::connect(&proxy.socket)
            .await
            .send("/a.B/C", frame(b""));
        let mut connection = h2::server::handshake(soon(runtime.accept()).await.unwrap().0)
            .await
            .unwrap();
        let call = soon(connection.accept()).await.unwrap().unwrap();
        pairs.push((response, call, connection));
    }
    for (response, _call, mut connection) in pairs {
        drop(response);
        assert!(
            soon(connection.accept())
                .await
                .is_none_or(|call| call.is_err())
        );
    }
}

#[tokio::test]
async fn a_runtime_that_drains_finishes_its_calls_and_later_ones_reach_its_successor() {
    let proxy = Proxy::start();
    let old = tokio::net::UnixListener::bind(&proxy.runtime_socket).unwrap();
    let caller = Caller::connect(&proxy.socket).await;
    let first = caller.send("/a.B/C", frame(b"first"));
    let mut connection = h2::server::handshake(soon(old.accept()).await.unwrap().0)
        .await
        .unwrap();
    let (request, respond) = soon(connection.accept()).await.unwrap().unwrap();
    let mut pings = connection.ping_pong().unwrap();
    connection.graceful_shutdown();
    tokio::spawn(async move { connection.accept().await.map(drop) });
    // Its answer shows that the GOAWAY was read.
    soon(pings.ping(h2::Ping::opaque())).await.unwrap();

    let _new = proxy.runtime(Exchange::echo);
    assert_eq!(
        caller.call("/a.B/C", frame(b"second")).await.body,
        frame(b"second")
    );
    let (head, body) = request.into_parts();
    Exchange {
        head,
        body,
        respond,
    }
    .echo()
    .await;
    assert_eq!(Answer::read(first).await.body, frame(b"first"));
}

/// grpc-go probes again only after the answer, which nothing else may be there to carry.
#[tokio::test]
async fn a_bandwidth_probe_is_answered_in_the_end() {
    let ping = |flags| [0, 0, 8, 6, flags, 0, 0, 0, 0, 2, 4, 16, 16, 9, 14, 7, 7];
    let proxy = Proxy::start();
    let mut stream = tokio::net::UnixStream::connect(&proxy.socket)
        .await
        .unwrap();
    stream
        .write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")
        .await
        .unwrap();
    for _ in 0..2 {
        stream.write_all(&ping(0)).await.unwrap();
        let mut answer = Vec::new();
        while !answer.ends_with(&ping(1)) {
            answer.push(soon(stream.read_u8()).await.unwrap());
        }
    }
}

#[tokio::test]
async fn pings_are_answered_on_a_connection_that_carries_nothing_else() {
    let proxy = Proxy::start();
    let stream = tokio::net::UnixStream::connect(&proxy.socket)
        .await
        .unwrap();
    let (_sender, mut connection) = h2::client::handshake(stream).await.unwrap();
    let mut pings = connection.ping_pong().unwrap();
    tokio::spawn(connection);
    for _ in 0..3 {
        soon(pings.ping(h2::Ping::opaque())).await.unwrap();
    }
}
