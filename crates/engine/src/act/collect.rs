//! Has the runtime remove dead containers and sandboxes, with the calls of the kubelet's garbage collection.

use std::time::Duration;

use futures_util::FutureExt;

use crate::cri::Verbosity;
use crate::cri::api::{
    ContainerState, PodSandboxState, RemoveContainerRequest, RemovePodSandboxRequest,
};
use crate::cri::{Client, Code, Method, Status};
use planner::model::{Garbage, Outcome, printable};

const CALL_TIME: Duration = Duration::from_secs(30);

pub async fn run(runtime: &Client, garbage: &Garbage) -> Outcome {
    let mut outcome = Outcome::Unneeded;
    let containers = garbage
        .containers()
        .iter()
        .map(|id| remove_container(runtime, id).left_future());
    let sandboxes = garbage
        .sandboxes()
        .iter()
        .map(|id| remove_sandbox(runtime, id).right_future());
    for removal in Vec::from_iter(containers.chain(sandboxes)) {
        match removal.await {
            Ok(()) => outcome = Outcome::Done,
            Err(status) if status.code() == Code::NotFound => {}
            Err(status) => return Outcome::Failed(printable(status.message())),
        }
    }
    outcome
}

/// A removal kills what runs, so the runtime is asked once more.
async fn remove_container(runtime: &Client, id: &str) -> Result<(), Status> {
    let state = runtime
        .container_status(id, Verbosity::Plain, CALL_TIME)
        .await?
        .status
        .map(|status| status.state);
    if ![
        ContainerState::ContainerCreated,
        ContainerState::ContainerExited,
    ]
    .iter()
    .any(|dead| state == Some(*dead as i32))
    {
        return Err(Status::failed_precondition(format!(
            "container {id} may run"
        )));
    }
    runtime
        .call(
            Method::RemoveContainer,
            RemoveContainerRequest {
                container_id: id.into(),
            },
            CALL_TIME,
        )
        .await
}

async fn remove_sandbox(runtime: &Client, id: &str) -> Result<(), Status> {
    let state = runtime
        .sandbox_status(id, Verbosity::Plain, CALL_TIME)
        .await?
        .status
        .map(|status| status.state);
    if state != Some(PodSandboxState::SandboxNotready as i32) {
        return Err(Status::failed_precondition(format!("sandbox {id} may run")));
    }
    runtime
        .call(
            Method::RemovePodSandbox,
            RemovePodSandboxRequest {
                pod_sandbox_id: id.into(),
            },
            CALL_TIME,
        )
        .await
}
