//! The proxy's own client.

use std::time::Duration;

use engine::cri::Client;
use engine::cri::Verbosity;
use k8s_cri::v1alpha2::{Container, ListContainersResponse};
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn it_finds_the_runtimes_version_of_cri_and_finds_it_again_after_an_upgrade() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("runtime.sock");
    let client = Client::new(&socket);
    assert_eq!(
        client.version().await.unwrap_err().code(),
        Code::Unavailable
    );
    for package in ["/runtime.v1alpha2.", "/runtime.v1."] {
        let runtime = Runtime::start(&socket, move |call| async move {
            if !call.head.uri.path().starts_with(package) {
                return call.fail(Code::Unimplemented, "unknown service");
            }
            // Past tonic's own limit of 4 MiB.
            let containers = ["ab", "a"].map(|id| Container {
                id: id.into(),
                image_ref: "x".repeat(3 << 20),
                ..Default::default()
            });
            call.ok(ListContainersResponse {
                containers: containers.into(),
            });
        });
        assert_eq!(client.containers().await.unwrap()[1].id, "a");
        assert_eq!(
            client.runtime_pid().await.unwrap() as u32,
            std::process::id()
        );
        drop(runtime);
        until(async || {
            client
                .version()
                .await
                .is_err_and(|status| status.code() == Code::Unavailable)
        })
        .await;
    }
}

#[tokio::test]
async fn a_hung_call_ends_as_deadline_exceeded() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("runtime.sock");
    let _runtime = Runtime::start(&socket, async |call| _ = call.hang().await);
    let status = soon(Client::new(&socket).sandbox_status(
        "a",
        Verbosity::Verbose,
        Duration::from_millis(50),
    ))
    .await
    .unwrap_err();
    assert_eq!(status.code(), Code::DeadlineExceeded);
}
