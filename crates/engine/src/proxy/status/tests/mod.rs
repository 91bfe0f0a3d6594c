//! The status layer over a model of a runtime, on a paused clock. The model speaks in the types of `k8s-cri`.

mod memory;
mod model;
mod rule_8;
mod slow;
mod table;

use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use k8s_cri::v1 as cri;
use prost::Message;
use tokio::sync::watch;
use tokio::time::Instant;

use super::StatusLayer;
use crate::cri::{Code, Method, Status};
use crate::hooks::Answer;
use crate::proxy::body::End;
use crate::proxy::link::Delivery;
use crate::proxy::{Body, Call, Next, Reply, Request, grpc};
use crate::report::Metrics;
use model::{Behaviour, Phase, Runtime};
use planner::model::{Mode, Policy};

const TIMEOUT: Duration = Duration::from_secs(3);
const NO_SUCH_CONTAINER: Behaviour = Behaviour::Fails(Code::Unknown, "Error: No such container: x");
const NETNS_BUSY: Behaviour = Behaviour::Fails(
    Code::Unknown,
    "failed to get sandbox ip: check network namespace closed: remove netns: unlinkat /var/run/netns/cni-1: device or \
     resource busy",
);
const NSENTER: Behaviour = Behaviour::Fails(
    Code::Unknown,
    "NetworkPlugin cni failed on the status hook for pod \"a_b\": Unexpected command output nsenter: cannot open : No \
     such file or directory",
);

struct Bench {
    layer: Arc<StatusLayer>,
    runtime: Arc<Mutex<Runtime>>,
    policy: watch::Sender<Policy>,
    procfs: tempfile::TempDir,
}

/// What the caller got.
#[derive(Debug)]
struct Got {
    result: Result<Bytes, Status>,
    from_runtime: bool,
    took: Duration,
}

/// Whether a process's network namespace has the model's two addresses, or only routes to them.
enum Netns {
    WithAddresses,
    RoutesOnly,
}

impl Bench {
    fn new(runtime_name: &'static str) -> Self {
        Self::counting(runtime_name, Metrics::default())
    }

    fn counting(runtime_name: &'static str, metrics: Metrics) -> Self {
        let runtime = Arc::new(Mutex::new(Runtime {
            name: runtime_name,
            ..Runtime::default()
        }));
        let policy = watch::Sender::new(Policy::default());
        let procfs = tempfile::tempdir().unwrap();
        let repaired = runtime.clone();
        let repair = Box::new(move |id| model::repair(repaired.clone(), id).boxed());
        let layer = StatusLayer::new(TIMEOUT, policy.subscribe(), metrics, repair);
        Self {
            layer: Arc::new(StatusLayer {
                procfs: procfs.path().into(),
                ..layer
            }),
            runtime,
            policy,
            procfs,
        }
    }

    fn runtime(&self) -> MutexGuard<'_, Runtime> {
        self.runtime.lock().unwrap()
    }

    fn set(&self, id: &str, phase: Phase, behaviour: Behaviour) {
        self.runtime().items.insert(id.into(), (phase, behaviour));
    }

    fn set_mode(&self, mode: Mode) {
        self.policy.send_modify(|policy| policy.mode = mode);
    }

    fn add_process(&self, pid: u32, cgroup: &str, netns: Netns) {
        let has_addresses = matches!(netns, Netns::WithAddresses);
        let folder = self.procfs.path().join(pid.to_string());
        std::fs::create_dir_all(folder.join("net")).unwrap();
        let route = if has_addresses {
            "/32 host LOCAL"
        } else {
            "/32 link UNICAST"
        };
        let routes = format!(
            "Main:\n  +-- 0.0.0.0/0 3 0 4\n     |-- 10.0.0.7\n        {route}\n     +-- 127.0.0.0/8 2 0 2\n        \
             |-- 127.0.0.1\n           /32 host LOCAL\n"
        );
        let inet6 = if has_addresses {
            "fd000000000000000000000000000007 02 40 00 80     eth0\n"
        } else {
            ""
        };
        std::fs::write(
            folder.join("cgroup"),
            format!("1:name=systemd:/\n0::/kubepods/pod1/{cgroup}\n"),
        )
        .unwrap();
        std::fs::write(folder.join("net/fib_trie"), routes).unwrap();
        std::fs::write(folder.join("net/if_inet6"), inet6).unwrap();
    }

    /// An ID that begins with `s` is a sandbox's.
    async fn status(&self, id: &str) -> Got {
        self.status_with(id, false).await
    }

    async fn status_with(&self, id: &str, verbose: bool) -> Got {
        let method = if id.starts_with('s') {
            Method::PodSandboxStatus
        } else {
            Method::ContainerStatus
        };
        self.call(
            method,
            cri::ContainerStatusRequest {
                container_id: id.into(),
                verbose,
            },
        )
        .await
    }

    async fn end(&self, method: Method, id: &str) -> Got {
        self.call(
            method,
            cri::RemoveContainerRequest {
                container_id: id.into(),
            },
        )
        .await
    }

    /// Lets the layer see a real answer, then changes the runtime.
    async fn after_a_real_answer(
        &self,
        id: &str,
        from: Phase,
        to: Phase,
        behaviour: Behaviour,
    ) -> (Got, Got) {
        self.set(id, from, Behaviour::Answers);
        let real = self.status(id).await;
        self.set(id, to, behaviour);
        (real, self.status(id).await)
    }

    async fn call(&self, method: Method, message: impl Message) -> Got {
        let received = Instant::now();
        let head = http::Request::post(format!(
            "http://localhost/runtime.v1.RuntimeService/{}",
            method.name()
        ));
        let (head, ()) = head
            .header(grpc::TIMEOUT, "120S")
            .body(())
            .unwrap()
            .into_parts();
        let call = Call {
            method,
            received,
            deadline: Some(received + Duration::from_secs(120)),
            link: Arc::default(),
            delivery: Delivery::Streamed,
        };
        let body = Body::whole(grpc::frame(&message.encode_to_vec()), End::Plain);
        let runtime = self.runtime.clone();
        let next = Next::new(move |request| model::answer(runtime.clone(), request));
        let response = self.layer.handle(Request { call, head, body }, &next).await;

        let from_runtime = response.head.headers.contains_key(model::MARK);
        let reply = Reply::read(response).await;
        let result = reply
            .status()
            .map(|()| reply.message().cloned().unwrap_or_default())
            .map_err(Status::clone);
        let mut body = reply.into_response().body;
        while poll_fn(|cx| body.poll_chunk(cx)).await.is_some() {}
        body.finish();
        Got {
            result,
            from_runtime,
            took: received.elapsed(),
        }
    }
}

impl Got {
    fn code(&self) -> Code {
        self.result.as_ref().map_or_else(Status::code, |_| Code::Ok)
    }

    fn decode<M: Message + Default>(&self) -> M {
        M::decode(self.result.clone().unwrap()).unwrap()
    }

    fn sandbox(&self) -> cri::PodSandboxStatus {
        self.decode::<cri::PodSandboxStatusResponse>()
            .status
            .unwrap()
    }

    fn container(&self) -> cri::ContainerStatus {
        self.decode::<cri::ContainerStatusResponse>()
            .status
            .unwrap()
    }
}
