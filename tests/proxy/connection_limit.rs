//! More clients than the proxy has descriptors.

use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;

use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tonic::Code;

use crate::support::*;

const DESCRIPTORS: usize = 128;

/// The binary, with few descriptors and no node to look at.
struct Cramped {
    process: Child,
    folder: tempfile::TempDir,
    _runtime: Runtime,
}

impl Cramped {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let runtime = Runtime::start(&folder.path().join("runtime.sock"), async |call| call.ok(()));
        let serve = format!(
            "ulimit -Sn {DESCRIPTORS}; exec \"$0\" serve --mode observe --listen $PWD/proxy.sock --state-dir $PWD/state \
             --runtime-endpoint $PWD/runtime.sock --kubelet-root $PWD/none --kubeconfig /dev/null --config /dev/null \
             --metrics-address :0"
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &serve, env!("CARGO_BIN_EXE_cri-janitor")]).current_dir(&folder).env_remove("NOTIFY_SOCKET");
        shell.stdin(Stdio::null()).stderr(File::create(folder.path().join("log")).unwrap()).kill_on_drop(true);
        let proxy = Self { process: shell.spawn().unwrap(), folder, _runtime: runtime };
        until(async || UnixStream::connect(proxy.socket()).await.is_ok()).await;
        proxy
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join("proxy.sock")
    }

    fn logged(&self, words: &str) -> usize {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap().matches(words).count()
    }

    async fn limit_descriptors(&self, limit: usize) {
        let arguments = [format!("--pid={}", self.process.id().unwrap()), format!("--nofile={limit}:")];
        assert!(Command::new("prlimit").args(arguments).status().await.unwrap().success());
    }
}

async fn assert_served(caller: &Caller) {
    assert_eq!(caller.call(&format!("{RUNTIME}/Version"), frame(b"")).await.status().code(), Code::Ok);
}

#[tokio::test]
async fn mute_and_leaked_connections_shut_nobody_out() {
    let proxy = Cramped::start().await;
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
    let proxy = Cramped::start().await;
    assert_served(&Caller::connect(&proxy.socket()).await).await;
    proxy.limit_descriptors(3).await;
    let waiting = Caller::connect(&proxy.socket()).await;
    until(async || proxy.logged("cannot accept") > 0).await;
    // Long enough for several more attempts.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    proxy.limit_descriptors(DESCRIPTORS).await;
    assert_served(&waiting).await;
    assert_eq!(proxy.logged("cannot accept"), 1);
}
