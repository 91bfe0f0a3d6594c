//! One way to the runtime, and what its process spends.

use std::fs;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use engine::proxy::grpc;
use h2::client::SendRequest;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use prost::Message;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;

pub struct Target {
    pub name: String,
    sender: SendRequest<Bytes>,
    pids: Vec<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu_nanos: u64,
    pub wake_ups: u64,
}

impl Usage {
    pub fn add(&mut self, before: Self, after: Self) {
        self.cpu_nanos += after.cpu_nanos.saturating_sub(before.cpu_nanos);
        self.wake_ups += after.wake_ups.saturating_sub(before.wake_ups);
    }
}

impl Target {
    /// From `NAME=SOCKET[=PID]`. All callers share the one connection, as the kubelet's do.
    pub async fn connect(argument: &str) -> Result<Self> {
        let mut parts = argument.split('=');
        let (name, socket) = parts
            .next()
            .zip(parts.next())
            .context("a target is NAME=SOCKET[=PID]")?;
        let stream = UnixStream::connect(socket)
            .await
            .with_context(|| format!("connect to {socket}"))?;
        // The most that grpc-go's windows grow to.
        let mut builder = h2::client::Builder::new();
        builder
            .initial_window_size(16 << 20)
            .initial_connection_window_size(16 << 20);
        let (sender, connection) = builder.handshake(stream).await?;
        tokio::spawn(connection);
        let mut target = Self {
            name: name.into(),
            sender,
            pids: vec![],
        };
        target.typed::<()>("Version", ()).await?;
        // socat has forked by now.
        if let Some(pid) = parts.next() {
            let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))?;
            target.pids = children
                .split_whitespace()
                .chain([pid])
                .map(Into::into)
                .collect();
        }
        Ok(target)
    }

    pub async fn call(
        &self,
        method: &str,
        request: Bytes,
        mut take: impl FnMut(&[u8]),
    ) -> Result<()> {
        let head = http::Request::post(format!(
            "http://localhost/runtime.v1.RuntimeService/{method}"
        ))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .header(
            "grpc-timeout",
            format!("{}m", fastrand::u32(119_000..120_000)),
        );
        let (response, mut stream) = self.sender.clone().send_request(head.body(())?, false)?;
        stream.send_data(request, true)?;
        let (head, mut body) = response.await?.into_parts();
        while let Some(chunk) = body.data().await.transpose()? {
            body.flow_control().release_capacity(chunk.len())?;
            take(&chunk);
        }
        let end = body.trailers().await?.unwrap_or(head.headers);
        ensure!(
            end.get(grpc::STATUS).is_some_and(|code| code == "0"),
            "{method} failed: {end:?}"
        );
        Ok(())
    }

    pub async fn typed<R: Message + Default>(
        &self,
        method: &str,
        request: impl Message,
    ) -> Result<R> {
        let mut reply = vec![];
        self.call(method, grpc::frame(&request.encode_to_vec()), |chunk| {
            reply.extend(chunk)
        })
        .await?;
        Ok(R::decode(
            grpc::only_message(&reply.into()).context("the reply is not one message")?,
        )?)
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        for thread in self
            .pids
            .iter()
            .flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")))
            .flatten()
            .flatten()
        {
            let number_after = |file, key| {
                let text = fs::read_to_string(thread.path().join(file)).ok()?;
                text.split_once(key)?
                    .1
                    .split_whitespace()
                    .next()?
                    .parse::<u64>()
                    .ok()
            };
            usage.cpu_nanos += number_after("schedstat", "").unwrap_or(0);
            usage.wake_ups += number_after("status", "\nvoluntary_ctxt_switches:").unwrap_or(0);
        }
        usage
    }

    /// Counts those of the thread that relays. strace slows it, so nothing is timed meanwhile.
    pub async fn system_calls<T>(&self, work: impl Future<Output = Result<T>>) -> Result<u64> {
        let mut command = tokio::process::Command::new("strace");
        command
            .args(["-c", "-U", "calls,name", "-p", &self.pids.join(",")])
            .stderr(Stdio::piped());
        let mut strace = command.kill_on_drop(true).spawn().context("start strace")?;
        let mut lines = BufReader::new(strace.stderr.take().context("no pipe")?).lines();
        for _ in &self.pids {
            let line = lines.next_line().await?.unwrap_or_default();
            ensure!(line.contains("attached"), "strace failed: {line}");
        }
        work.await?;
        kill(
            Pid::from_raw(strace.id().context("strace ended")? as i32),
            Signal::SIGINT,
        )?;
        let mut total = None;
        while let Some(line) = lines.next_line().await? {
            total = line
                .strip_suffix("total")
                .and_then(|calls| calls.trim().parse().ok())
                .or(total);
        }
        strace.wait().await?;
        total.context("strace printed no total")
    }
}
