//! More clients than the proxy has descriptors.

use tokio::net::UnixStream;
use tonic::Code;

use crate::support::*;

const DESCRIPTORS: usize = 128;

fn descriptors(limit: usize) -> String {
    format!("--nofile={limit}:")
}

async fn start() -> (Binary, Runtime) {
    let proxy = Binary::start(&descriptors(DESCRIPTORS)).await;
    let runtime = Runtime::start(&proxy.runtime_socket(), async |call| call.ok(()));
    (proxy, runtime)
}

async fn assert_served(caller: &Caller) {
    assert_eq!(
        caller
            .call(&format!("{RUNTIME}/Version"), frame(b""))
            .await
            .status()
            .code(),
        Code::Ok
    );
}

#[tokio::test]
async fn mute_and_leaked_connections_shut_nobody_out() {
    let (proxy, _runtime) = start().await;
    let early = Caller::connect(&proxy.socket()).await;
    assert_served(&early).await;
    let mut mute = Vec::new();
    for _ in 0..DESCRIPTORS {
        mute.push(UnixStream::connect(proxy.socket()).await.unwrap());
    }
    assert_served(&Caller::connect(&proxy.socket()).await).await;
    assert_served(&early).await;

    let mut leaked = Vec::new();
    for _ in 0..DESCRIPTORS {
        leaked.push(Caller::connect(&proxy.socket()).await);
        assert_served(leaked.last().unwrap()).await;
        assert_served(&early).await;
    }
    assert_eq!(proxy.logged("Too many open files"), 0);
    assert!((1..10).contains(&proxy.logged("too many connections")));
}

#[tokio::test]
async fn a_failure_to_accept_is_not_logged_each_time() {
    let (proxy, _runtime) = start().await;
    assert_served(&Caller::connect(&proxy.socket()).await).await;
    proxy.set_limit(&descriptors(3)).await;
    let waiting = Caller::connect(&proxy.socket()).await;
    until(async || proxy.logged("cannot accept") > 0).await;
    // Long enough for several more attempts.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    proxy.set_limit(&descriptors(DESCRIPTORS)).await;
    assert_served(&waiting).await;
    assert_eq!(proxy.logged("cannot accept"), 1);
}
