//! The status layer as a typed client sees it, with the runtimes' own error messages. Its timing has unit tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use k8s_cri::{v1, v1alpha2};
use tonic::Code;

use crate::support::*;

fn stopped_sandbox() -> v1::ListPodSandboxResponse {
    let metadata = Some(v1::PodSandboxMetadata {
        name: "a".into(),
        uid: "b".into(),
        namespace: "c".into(),
        attempt: 0,
    });
    let items = vec![v1::PodSandbox {
        id: "s".into(),
        metadata,
        state: 1,
        created_at: 1,
        ..Default::default()
    }];
    v1::ListPodSandboxResponse { items }
}

#[tokio::test]
async fn dockershim_is_amended_and_asked_in_v1alpha2() {
    let proxy = Proxy::start();
    let _runtime = proxy.runtime(async |mut call| {
        match call
            .head
            .uri
            .path()
            .strip_prefix("/runtime.v1alpha2.RuntimeService/")
        {
            Some("ListContainers") => {
                assert_eq!(
                    call.request::<v1alpha2::ListContainersRequest>()
                        .await
                        .filter
                        .unwrap()
                        .id,
                    "c"
                );
                call.ok(v1alpha2::ListContainersResponse::default());
            }
            Some(_) => call.fail(Code::Unknown, "Error: No such container: c"),
            None => call.fail(
                Code::Unimplemented,
                "unknown service runtime.v1.RuntimeService",
            ),
        }
    });
    let mut client = v1alpha2::runtime_service_client::RuntimeServiceClient::new(proxy.channel());
    for verbose in [false, true] {
        let request = v1alpha2::ContainerStatusRequest {
            container_id: "c".into(),
            verbose,
        };
        let status = client.container_status(request).await.unwrap_err();
        assert_eq!(
            (status.code(), status.message()),
            (Code::NotFound, "Error: No such container: c")
        );
    }
    client
        .stop_container(v1alpha2::StopContainerRequest {
            container_id: "c".into(),
            timeout: 30,
        })
        .await
        .unwrap();
    client
        .remove_container(v1alpha2::RemoveContainerRequest {
            container_id: "c".into(),
        })
        .await
        .unwrap();
}

#[tokio::test]
async fn a_stopped_sandbox_whose_netns_stays_broken_is_reported_from_its_list_entry() {
    let proxy = Proxy::start();
    let _runtime = proxy.runtime(async |call| match call.method() {
        "ListPodSandbox" => call.ok(stopped_sandbox()),
        _ => call.fail(
            Code::Unknown,
            "failed to get sandbox ip: check network namespace closed: remove netns: busy",
        ),
    });
    let mut client = v1::runtime_service_client::RuntimeServiceClient::new(proxy.channel());
    let request = v1::PodSandboxStatusRequest {
        pod_sandbox_id: "s".into(),
        verbose: false,
    };
    let status = client
        .pod_sandbox_status(request)
        .await
        .unwrap()
        .into_inner()
        .status
        .unwrap();
    assert_eq!(
        (status.state(), status.metadata),
        (
            v1::PodSandboxState::SandboxNotready,
            stopped_sandbox().items[0].metadata.clone()
        )
    );
    assert_eq!(*proxy.repaired.lock().unwrap(), ["s"]);
}

#[tokio::test]
async fn the_errors_of_crio_pass_unchanged() {
    let errors = [
        (
            "PodSandboxStatus",
            Code::NotFound,
            "could not find pod \"s\": PodSandbox with ID starting with s not found",
        ),
        (
            "ContainerStatus",
            Code::NotFound,
            "could not find container \"s\": container with ID starting with s not found",
        ),
        (
            "StopPodSandbox",
            Code::Unknown,
            "StopPodSandbox failed as the sandbox is not created: s",
        ),
        (
            "StopPodSandbox",
            Code::Unknown,
            "network teardown failed for pod sandbox k8s_a(s): no such container",
        ),
        (
            "StopPodSandbox",
            Code::Unknown,
            "unable to remove managed namespaces: device or resource busy",
        ),
        (
            "RemovePodSandbox",
            Code::Unknown,
            "failed to delete container a in pod sandbox s: device or resource busy",
        ),
    ];
    let proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let caller = Caller::connect(&proxy.socket).await;
    for (method, code, text) in errors {
        let response = caller.send(&format!("{RUNTIME}/{method}"), frame(b"\x0a\x01s"));
        let call = soon(calls.recv()).await.unwrap();
        assert_eq!(
            call.head.headers["content-type"], "application/grpc",
            "CRI-O tells gRPC by exactly this"
        );
        call.fail(code, text);
        let status = Answer::read(response).await.status();
        assert_eq!((status.code(), status.message()), (code, text));
    }
    assert!(calls.is_empty() && proxy.repaired.lock().unwrap().is_empty());
}

#[tokio::test]
async fn a_hung_status_is_answered_from_memory_until_a_streamed_list_lacks_it() {
    let proxy = Proxy::with_status_timeout(Duration::from_secs(1));
    let hangs = Arc::new(AtomicBool::new(false));
    let real = v1::ContainerStatus {
        id: "c".into(),
        state: 1,
        log_path: "/var/log/0.log".into(),
        ..Default::default()
    };
    let script_hangs = hangs.clone();
    let script_real = real.clone();
    let _runtime = proxy.runtime(move |call| {
        let hangs = script_hangs.load(SeqCst);
        let status = Some(script_real.clone());
        let list = |id: &str| v1::ListContainersResponse {
            containers: vec![v1::Container {
                id: id.into(),
                state: 1,
                ..Default::default()
            }],
        };
        async move {
            match call.method() {
                "ListContainers" => call.ok(list("c")),
                "StreamContainers" => call.ok(list("another")),
                _ if hangs => _ = call.hang().await,
                _ => call.ok(v1::ContainerStatusResponse {
                    status,
                    ..Default::default()
                }),
            }
        }
    });
    let mut client = v1::runtime_service_client::RuntimeServiceClient::new(proxy.channel());
    let mut status = async || {
        let request = v1::ContainerStatusRequest {
            container_id: "c".into(),
            verbose: false,
        };
        client
            .container_status(request)
            .await
            .map(|reply| reply.into_inner().status.unwrap())
            .map_err(|it| it.code())
    };
    until(async || status().await.is_ok()).await;
    hangs.store(true, SeqCst);
    until(async || status().await == Ok(real.clone())).await;
    assert!(
        proxy
            .metrics
            .render()
            .contains("cri_janitor_hung_statuses 1\n")
    );

    Caller::connect(&proxy.socket)
        .await
        .call(&format!("{RUNTIME}/StreamContainers"), frame(b""))
        .await;
    assert_eq!(status().await, Err(Code::Unavailable));
}
