//! The real binary, for limits that apply to a whole process.

use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;

use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::until;

/// `serve`, with no node to observe.
pub struct Binary {
    process: Child,
    folder: tempfile::TempDir,
}

impl Binary {
    /// `limit` is an option of `prlimit`.
    pub async fn start(limit: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let serve = format!(
            "exec prlimit {limit} \"$0\" serve --mode observe --listen $PWD/proxy.sock --state-dir $PWD/state \
             --runtime-endpoint $PWD/runtime.sock --kubelet-root $PWD/none --kubeconfig /dev/null --config /dev/null \
             --metrics-address :0"
        );
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &serve, env!("CARGO_BIN_EXE_cri-janitor")])
            .current_dir(&folder)
            .env_remove("NOTIFY_SOCKET");
        shell
            .stdin(Stdio::null())
            .stderr(File::create(folder.path().join("log")).unwrap())
            .kill_on_drop(true);
        let proxy = Self {
            process: shell.spawn().unwrap(),
            folder,
        };
        until(async || UnixStream::connect(proxy.socket()).await.is_ok()).await;
        proxy
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("proxy.sock")
    }

    pub fn runtime_socket(&self) -> PathBuf {
        self.folder.path().join("runtime.sock")
    }

    pub fn logged(&self, text: &str) -> usize {
        std::fs::read_to_string(self.folder.path().join("log"))
            .unwrap()
            .matches(text)
            .count()
    }

    pub async fn set_limit(&self, limit: &str) {
        let pid = format!("--pid={}", self.process.id().unwrap());
        assert!(
            Command::new("prlimit")
                .args([&pid, limit])
                .status()
                .await
                .unwrap()
                .success()
        );
    }
}
