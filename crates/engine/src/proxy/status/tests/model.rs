//! A runtime whose items have a true state, and whose answers about them may fail, hang or mislead.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_cri::v1::*;
use prost::Message;
use tokio::time::sleep;

use crate::cri::{Code, Method, Status};
use crate::proxy::body::End;
use crate::proxy::{Body, Reply, Request, Response, Unary, grpc};

/// A header on each of the runtime's own answers.
pub const MARK: &str = "x-from-runtime";
pub const EXIT_CODE: i32 = 7;
/// Field 99 of a status, which no version of CRI has yet.
pub const FUTURE_FIELD: &[u8] = b"\x9a\x06\x06future";

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Phase {
    /// A created container, or a ready sandbox whose network is not up yet.
    Starting,
    Running,
    /// A container in state UNKNOWN. A sandbox is still ready.
    Unknown,
    Ended,
    Gone,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Behaviour {
    #[default]
    Answers,
    /// Answers with a sandbox's address or a container's log path left out.
    Omits,
    Slow(Duration),
    Hangs,
    Fails(Code, &'static str),
    /// Fails after that time.
    Late(Duration, Code, &'static str),
}

#[derive(Default)]
pub struct Runtime {
    pub name: &'static str,
    pub items: BTreeMap<String, (Phase, Behaviour)>,
    pub lists: Behaviour,
    /// `Answers` makes the item answer again. The rest leave it as it is.
    pub repairs: Behaviour,
    pub repaired: Vec<String>,
    pub calls: Vec<Method>,
    /// Cloned by each status call in flight that is not verbose.
    pub probes: HashMap<String, Arc<()>>,
    pub most_probes: usize,
    pub annotation: String,
}

impl Runtime {
    pub fn count(&self, method: Method) -> usize {
        self.calls.iter().filter(|call| **call == method).count()
    }

    /// An ID that ends with `host` is on the host's network.
    pub fn sandbox(&self, id: &str, phase: Phase) -> PodSandboxStatus {
        let mode = if id.ends_with("host") {
            NamespaceMode::Node
        } else {
            NamespaceMode::Pod
        };
        let options = Some(NamespaceOption {
            network: mode.into(),
            ..Default::default()
        });
        let network = PodSandboxNetworkStatus {
            ip: "10.0.0.7".into(),
            additional_ips: vec![PodIp {
                ip: "fd00::7".into(),
            }],
        };
        let has_address =
            mode == NamespaceMode::Pod && phase > Phase::Starting && phase < Phase::Ended;
        PodSandboxStatus {
            id: id.into(),
            metadata: Some(PodSandboxMetadata {
                name: "a".into(),
                uid: id.into(),
                namespace: "b".into(),
                attempt: 2,
            }),
            state: (phase >= Phase::Ended).into(),
            created_at: 1,
            network: Some(if has_address {
                network
            } else {
                Default::default()
            }),
            linux: Some(LinuxPodSandboxStatus {
                namespaces: Some(Namespace { options }),
            }),
            labels: [("label".into(), id.into())].into(),
            annotations: [("annotation".into(), self.annotation.clone())].into(),
            runtime_handler: "runc".into(),
        }
    }

    pub fn container(&self, id: &str, phase: Phase) -> ContainerStatus {
        let state = match phase {
            Phase::Starting => ContainerState::ContainerCreated,
            Phase::Running => ContainerState::ContainerRunning,
            Phase::Unknown => ContainerState::ContainerUnknown,
            Phase::Ended | Phase::Gone => ContainerState::ContainerExited,
        };
        ContainerStatus {
            id: id.into(),
            state: state.into(),
            exit_code: if phase == Phase::Ended { EXIT_CODE } else { 0 },
            log_path: format!("/var/log/pods/{id}/0.log"),
            annotations: [("annotation".into(), self.annotation.clone())].into(),
            ..Default::default()
        }
    }

    fn status(&self, id: &str, phase: Phase, behaviour: Behaviour) -> Vec<u8> {
        let (mut status, beside) = if id.starts_with('s') {
            let containers_statuses = vec![self.container("c", phase)];
            let beside = PodSandboxStatusResponse {
                containers_statuses,
                timestamp: 5,
                ..Default::default()
            };
            let mut sandbox = self.sandbox(id, phase);
            if behaviour == Behaviour::Omits {
                sandbox.network = Some(Default::default());
            }
            (sandbox.encode_to_vec(), beside.encode_to_vec())
        } else {
            let mut container = self.container(id, phase);
            if behaviour == Behaviour::Omits {
                container.log_path.clear();
            }
            (container.encode_to_vec(), vec![])
        };
        status.extend(FUTURE_FIELD);
        [status.encode_to_vec(), beside].concat()
    }

    /// A message for each entry. Joined, they are one list.
    fn list(&self, of_sandboxes: bool, prefix: &str) -> Vec<Vec<u8>> {
        let entry = |id: &String, phase| {
            if !of_sandboxes {
                let state = self.container(id, phase).state;
                let containers = vec![Container {
                    id: id.clone(),
                    state,
                    ..Default::default()
                }];
                return ListContainersResponse { containers }.encode_to_vec();
            }
            let PodSandboxStatus {
                id,
                metadata,
                state,
                created_at,
                labels,
                annotations,
                runtime_handler,
                ..
            } = self.sandbox(id, phase);
            let items = vec![PodSandbox {
                id,
                metadata,
                state,
                created_at,
                labels,
                annotations,
                runtime_handler,
            }];
            ListPodSandboxResponse { items }.encode_to_vec()
        };
        let wanted = |id: &str, phase| {
            phase != Phase::Gone && id.starts_with('s') == of_sandboxes && id.starts_with(prefix)
        };
        self.items
            .iter()
            .filter(|(id, it)| wanted(id, it.0))
            .map(|(id, it)| entry(id, it.0))
            .collect()
    }

    /// How to answer, and the messages of a success.
    fn script(&mut self, unary: &Unary) -> (Behaviour, Vec<Vec<u8>>, Option<Arc<()>>) {
        use Method::*;
        let method = unary.call.method;
        self.calls.push(method);
        if let ListPodSandbox | ListContainers | StreamPodSandboxes | StreamContainers = method {
            let filter = unary
                .decode::<ListPodSandboxRequest>()
                .unwrap()
                .filter
                .unwrap_or_default();
            let entries = self.list(
                matches!(method, ListPodSandbox | StreamPodSandboxes),
                &filter.id,
            );
            let streamed = matches!(method, StreamPodSandboxes | StreamContainers);
            return (
                self.lists,
                if streamed {
                    entries
                } else {
                    vec![entries.concat()]
                },
                None,
            );
        }
        if method == Version {
            let version = VersionResponse {
                runtime_name: self.name.into(),
                ..Default::default()
            };
            return (Behaviour::Answers, vec![version.encode_to_vec()], None);
        }
        let ContainerStatusRequest {
            container_id: id,
            verbose,
        } = unary.decode().unwrap();
        let (phase, behaviour) = match self
            .items
            .iter()
            .find(|(full, _)| full.starts_with(&id))
            .unwrap()
            .1
        {
            (Phase::Gone, Behaviour::Answers | Behaviour::Omits | Behaviour::Slow(_)) => {
                (Phase::Gone, Behaviour::Fails(Code::NotFound, "not found"))
            }
            item => *item,
        };
        if !matches!(method, PodSandboxStatus | ContainerStatus) {
            return (behaviour, vec![vec![]], None);
        }
        let probe = (!verbose).then(|| self.probes.entry(id.clone()).or_default().clone());
        self.most_probes = self.most_probes.max(
            probe
                .as_ref()
                .map_or(0, |probe| Arc::strong_count(probe) - 1),
        );
        (behaviour, vec![self.status(&id, phase, behaviour)], probe)
    }
}

async fn act(behaviour: Behaviour) -> Result<(), Status> {
    match behaviour {
        Behaviour::Answers | Behaviour::Omits => {}
        Behaviour::Slow(time) => sleep(time).await,
        Behaviour::Hangs => std::future::pending().await,
        Behaviour::Fails(code, text) => return Err(Status::new(code, text)),
        Behaviour::Late(time, code, text) => {
            sleep(time).await;
            return Err(Status::new(code, text));
        }
    }
    Ok(())
}

pub async fn answer(runtime: Arc<Mutex<Runtime>>, request: Request) -> Response {
    let unary = Unary::read(&mut { request }).await.unwrap();
    let (behaviour, messages, _probe) = runtime.lock().unwrap().script(&unary);
    let mut response = act(behaviour).await.map_or_else(Response::error, |()| {
        let bytes = messages
            .iter()
            .map(|message| grpc::frame(message))
            .collect::<Vec<_>>()
            .concat();
        let body = Body::whole(bytes.into(), End::Trailers(grpc::trailers(&Status::ok(""))));
        Response {
            body,
            ..Reply::ok("").into_response()
        }
    });
    response.head.headers.insert(MARK, 1.into());
    response
}

pub async fn repair(runtime: Arc<Mutex<Runtime>>, id: String) {
    let behaviour = {
        let mut runtime = runtime.lock().unwrap();
        runtime.repaired.push(id.clone());
        if runtime.repairs == Behaviour::Answers {
            runtime.items.get_mut(&id).unwrap().1 = Behaviour::Answers;
        }
        runtime.repairs
    };
    let _ = act(behaviour).await;
}
