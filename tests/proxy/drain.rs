//! Stopping without failing a call.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use engine::cri::Client;
use engine::proxy::Drain;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tonic::Code;

use crate::not_taken;
use crate::support::*;

#[tokio::test]
async fn a_drain_ends_event_streams_and_waits_for_other_calls() {
    let mut proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let caller = Caller::connect(&proxy.socket).await;
    let mut call = async |path: &str| {
        (
            caller.send(path, frame(b"")),
            soon(calls.recv()).await.unwrap(),
        )
    };
    let (pulled, pull) = call("/runtime.v1.ImageService/PullImage").await;
    let (quiet, _quiet) = call(&format!("{RUNTIME}/GetContainerEvents")).await;
    let (busy, mut events) = call(&format!("{RUNTIME}/GetContainerEvents")).await;
    let _events = events.begin();
    let busy = soon(busy).await.unwrap();
    let _idle = Caller::connect(&proxy.socket).await;

    proxy.drain(Drain::Fully);
    assert_eq!(Answer::read(quiet).await.status().code(), Code::Unavailable);
    assert_eq!(
        Answer::finish(busy).await.status().code(),
        Code::Unavailable
    );
    // A closed listener lives on for a moment in a child that another test is starting.
    until(async || UnixStream::connect(&proxy.socket).await.is_err()).await;

    // Longer than any wait of the drain's own.
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(3600)).await;
    tokio::time::resume();
    assert!(!proxy.serving.is_finished());
    pull.ok(());
    assert_eq!(Answer::read(pulled).await.status().code(), Code::Ok);
    soon(&mut proxy.serving).await.unwrap().unwrap();
}

#[tokio::test]
async fn neither_a_mute_client_nor_an_unknown_endless_stream_holds_a_drain() {
    let mut proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let _mute = UnixStream::connect(&proxy.socket).await.unwrap();
    let _stream = Caller::connect(&proxy.socket).await.send(
        "/containerd.services.events.v1.Events/Subscribe",
        frame(b""),
    );
    let _subscription = soon(calls.recv()).await;
    proxy.drain(Drain::Fully);
    tokio::time::pause();
    soon(&mut proxy.serving).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_bounded_drain_gives_up_on_a_hung_call() {
    let mut proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let response = Caller::connect(&proxy.socket)
        .await
        .send(&format!("{RUNTIME}/ExecSync"), frame(b""));
    let call = soon(calls.recv()).await.unwrap();
    proxy.drain(Drain::Within(Duration::from_millis(50)));
    soon(&mut proxy.serving).await.unwrap().unwrap();
    assert!(soon(response).await.is_err());
    assert_eq!(soon(call.hang()).await, Some(h2::Reason::CANCEL));
}

#[tokio::test]
async fn sigterm_lets_a_call_finish_even_with_the_metrics_port_taken() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let (sender, mut pulls) = tokio::sync::mpsc::unbounded_channel();
    let _runtime = Runtime::start(&path("runtime.sock"), move |call| {
        let sender = sender.clone();
        async move {
            if call.method() == "PullImage" {
                sender.send(call).unwrap()
            } else {
                call.ok(())
            }
        }
    });
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    std::fs::write(path("config.toml"), "").unwrap();
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_cri-janitor"));
    command.args([
        "serve",
        "--mode",
        "observe",
        "--metrics-address",
        &taken.local_addr().unwrap().to_string(),
    ]);
    let paths = [
        ("--listen", "proxy.sock"),
        ("--runtime-endpoint", "runtime.sock"),
        ("--config", "config.toml"),
        ("--state-dir", "state"),
        ("--kubelet-root", "kubelet"),
        ("--kubeconfig", "kubeconfig"),
    ];
    for (flag, name) in paths {
        command.arg(flag).arg(path(name));
    }
    let mut serve = command
        .env_clear()
        .stderr(std::process::Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    until(async || UnixStream::connect(path("proxy.sock")).await.is_ok()).await;

    let response = Caller::connect(&path("proxy.sock"))
        .await
        .send("/runtime.v1.ImageService/PullImage", frame(b""));
    let pull = soon(pulls.recv()).await.unwrap();
    kill(Pid::from_raw(serve.id().unwrap() as i32), Signal::SIGTERM).unwrap();
    until(async || UnixStream::connect(path("proxy.sock")).await.is_err()).await;
    pull.ok(());
    assert_eq!(Answer::read(response).await.status().code(), Code::Ok);
    assert!(soon(serve.wait()).await.unwrap().success());
}

/// A client whose write fails may never read the GOAWAY.
#[tokio::test]
async fn a_drained_connection_still_takes_a_write() {
    const PING: u8 = 6;
    const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    let mut proxy = Proxy::start();
    let mut stream = UnixStream::connect(&proxy.socket).await.unwrap();
    stream
        .write_all(&[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &SETTINGS].concat())
        .await
        .unwrap();
    soon(stream.readable()).await.unwrap();
    proxy.drain(Drain::Fully);
    let mut stream = stream.into_std().unwrap();
    stream.set_nonblocking(false).unwrap();
    // The clock stands still while the client's thread runs, however slow that is.
    tokio::time::pause();
    let client = tokio::task::spawn_blocking(move || {
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        let mut head = [0; 9];
        while stream.read(&mut head[..1])? > 0 {
            stream.read_exact(&mut head[1..])?;
            let mut payload = vec![0; head[2].into()];
            stream.read_exact(&mut payload)?;
            if head[3] == PING {
                head[4] = 1;
                stream.write_all(&[&head[..], &payload].concat())?;
            }
        }
        // More than the socket's buffer, so the proxy must still be reading.
        stream.write_all(&vec![0; 8 << 20])
    });
    client.await.unwrap().unwrap();
    soon(&mut proxy.serving).await.unwrap().unwrap();
}

/// A call that crosses the GOAWAY must learn that it was not taken, since only then does the kubelet send it again.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_call_that_races_a_drain_is_answered_or_told_that_it_was_not_taken() {
    for _ in 0..400 {
        let mut proxy = Proxy::start();
        let reached = Arc::new(AtomicUsize::new(0));
        let counter = reached.clone();
        let _runtime = proxy.runtime(move |mut call| {
            let counter = counter.clone();
            async move {
                // A runtime does nothing for a call that is withdrawn before its message.
                if let Some(Ok(_)) = call.body.data().await {
                    counter.fetch_add(1, SeqCst);
                    call.ok(());
                }
            }
        });
        let mut callers = Vec::new();
        for _ in 0..4 {
            let client = Client::new(&proxy.socket);
            client.version().await.unwrap();
            callers.push(tokio::spawn(async move {
                let mut answered = 1;
                loop {
                    match client.version().await {
                        Ok(_) => answered += 1,
                        Err(status) => return (answered, status),
                    }
                }
            }));
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
        proxy.drain(Drain::Fully);
        let mut answered = 0;
        for caller in callers {
            let (count, status) = soon(caller).await.unwrap();
            assert!(
                not_taken::says(&status) || status.message().contains("cannot connect"),
                "{status:?}"
            );
            answered += count;
        }
        assert_eq!(reached.load(SeqCst), answered);
    }
}
