//! A DRA driver with no devices. It fails to unprepare a claim while /run/keep-CLAIM exists.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Once;

use prost::Message;
use serde_json::json;
use tonic::Status;

use super::pod::Pod;
use super::spec::Spec;
use super::wait::until;
use super::{TOKIO, api, csi, grpc, node};

pub const NAME: &str = "devices.dra.test";
pub const SOCKET: &str = "/var/lib/kubelet/plugins_registry/devices.sock";

#[derive(Message)]
struct Request {
    #[prost(message, repeated, tag = "1")]
    claims: Vec<Claim>,
}

#[derive(Message)]
struct Claim {
    #[prost(string, tag = "2")]
    uid: String,
    #[prost(string, tag = "3")]
    name: String,
}

#[derive(Message)]
struct Reply {
    #[prost(map = "string, message", tag = "1")]
    claims: HashMap<String, ()>,
}

fn answer(method: &str, request: &[u8]) -> Result<Vec<u8>, Status> {
    match method {
        "GetInfo" => Ok(csi::plugin_info("DRAPlugin", NAME, "v1.DRAPlugin")),
        "NotifyRegistrationStatus" => Ok(Vec::new()),
        "NodePrepareResources" | "NodeUnprepareResources" => {
            let claims = Request::decode(request).unwrap().claims;
            if method.contains("Unprepare")
                && claims
                    .iter()
                    .any(|it| Path::new(&format!("/run/keep-{}", it.name)).exists())
            {
                return Err(Status::internal("the device does not reset"));
            }
            Ok(Reply {
                claims: claims.into_iter().map(|claim| (claim.uid, ())).collect(),
            }
            .encode_to_vec())
        }
        _ => Err(Status::unimplemented(method)),
    }
}

/// Starts the pod with a claim of its own name. No scheduler runs, so this allocates the claim and binds the pod.
pub fn start_pod(spec: Spec) -> Pod {
    static DRIVER: Once = Once::new();
    DRIVER.call_once(|| {
        TOKIO.spawn(grpc::serve_plugin(SOCKET, answer));
        until("the DRA driver is registered", || {
            node::log("kubelet").contains("devices.sock")
        });
    });
    let name = spec.manifest["metadata"]["name"]
        .as_str()
        .unwrap()
        .to_owned();
    let claims = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";
    let request = json!({"name": "r", "exactly": {"deviceClassName": "test"}});
    api::create(
        claims,
        &json!({"metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}}),
    );
    let spec = spec.set(
        "/spec",
        json!({"nodeName": "", "resourceClaims": [{"name": "d", "resourceClaimName": name}]}),
    );
    let mut pod = spec
        .container(json!({"resources": {"claims": [{"name": "d"}]}}))
        .create();
    api::patch(
        &format!("{claims}/{name}/status"),
        &json!({"status": {
            "allocation": {"devices": {"results": [{"request": "r", "driver": NAME, "pool": "p", "device": "d"}]}},
            "reservedFor": [{"resource": "pods", "name": name, "uid": pod.uid}],
        }}),
    );
    api::create(
        &format!("{}/binding", pod.path()),
        &json!({"metadata": {"name": name}, "target": {"name": "node"}}),
    );
    pod.await_ready();
    pod
}
