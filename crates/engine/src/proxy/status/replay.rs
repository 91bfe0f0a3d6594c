//! Which earlier reply may be given again, and how one is amended. No I/O.
//!
//! A reply is never re-encoded: protobuf merges a field that comes twice, so an amendment is appended to its bytes.

use std::net::IpAddr;

use bytes::Bytes;
use prost::Message;

use super::query::Listed;
use crate::cri::api::*;

const READY: i32 = PodSandboxState::SandboxReady as i32;
const STOPPED: i32 = PodSandboxState::SandboxNotready as i32;

/// Either status reply, with its status left as bytes.
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    status: Vec<Bytes>,
}

/// A copy of the reply's status alone. Beside it a sandbox's reply may have its containers' statuses and a time,
/// which the kubelet would take for fresh.
pub fn lasting_part(message: &Bytes) -> Option<Bytes> {
    Some(
        Envelope::decode(message.clone())
            .ok()?
            .encode_to_vec()
            .into(),
    )
}

pub fn if_list_agrees(id: &str, earlier: Bytes, listed: &Listed) -> Option<Bytes> {
    let agrees = match listed {
        // Without an address the kubelet would recreate the sandbox, which may have got one since.
        Listed::Sandbox(listed) => {
            sandbox(id, &earlier).is_some_and(|it| it.state == listed.state && !lacks_address(&it))
        }
        // The kubelet deletes `log_path*`: for an empty path, everything in its working directory.
        Listed::Container(state) => (ContainerStatusResponse::decode(&*earlier).ok()?.status)
            .is_some_and(|it| it.id == id && it.state == *state as i32 && !it.log_path.is_empty()),
        Listed::Absent | Listed::Unclear => false,
    };
    agrees.then_some(earlier)
}

/// Only a sandbox's state can be taken from a list, and only towards stopped: a list has no address, exit code or
/// log path.
pub fn with_listed_state(id: &str, earlier: Option<Bytes>, listed: &Listed) -> Option<Bytes> {
    match listed {
        Listed::Sandbox(entry) if entry.state == STOPPED => {
            match earlier.filter(|it| sandbox(id, it).is_some()) {
                Some(earlier) => Some(append(
                    &earlier,
                    PodSandboxStatus {
                        state: STOPPED,
                        ..Default::default()
                    },
                )),
                None => from_list_entry(entry),
            }
        }
        _ => if_list_agrees(id, earlier?, listed),
    }
}

fn from_list_entry(entry: &PodSandbox) -> Option<Bytes> {
    let PodSandbox {
        id,
        metadata,
        state,
        created_at,
        labels,
        annotations,
        runtime_handler,
    } = entry.clone();
    // The kubelet takes a status without these for an error, and the runtime's own error says more.
    let named = metadata.as_ref().is_some_and(|it| {
        [&it.name, &it.namespace, &it.uid]
            .iter()
            .all(|it| !it.is_empty())
    });
    let status = PodSandboxStatus {
        id,
        metadata,
        state,
        created_at,
        network: None,
        linux: None,
        labels,
        annotations,
        runtime_handler,
    };
    (named && created_at != 0).then(|| append(&[], status))
}

pub fn says_stopped(reply: &[u8]) -> bool {
    PodSandboxStatusResponse::decode(reply)
        .is_ok_and(|reply| reply.status.is_some_and(|it| it.state == STOPPED))
}

/// Whether the kubelet would recreate this sandbox for want of an address.
pub fn lacks_address(status: &PodSandboxStatus) -> bool {
    let options = status.linux.and_then(|linux| linux.namespaces?.options);
    let on_host_network =
        options.is_some_and(|options| options.network == NamespaceMode::Node as i32);
    status.state == READY
        && !on_host_network
        && status
            .network
            .as_ref()
            .is_some_and(|network| network.ip.is_empty())
}

pub fn network_of(id: &str, earlier: &[u8]) -> Option<PodSandboxNetworkStatus> {
    sandbox(id, earlier)
        .filter(|it| it.state == READY)?
        .network
        .filter(|network| !network.ip.is_empty())
}

/// The reply with those earlier addresses that are still present, if the first one is.
pub fn with_network(
    reply: &[u8],
    mut earlier: PodSandboxNetworkStatus,
    present: &[IpAddr],
) -> Option<Bytes> {
    let is_present = |ip: &str| ip.parse().is_ok_and(|ip| present.contains(&ip));
    earlier
        .additional_ips
        .retain(|additional| is_present(&additional.ip));
    is_present(&earlier.ip).then(|| {
        append(
            reply,
            PodSandboxStatus {
                network: Some(earlier),
                ..Default::default()
            },
        )
    })
}

fn sandbox(id: &str, reply: &[u8]) -> Option<PodSandboxStatus> {
    PodSandboxStatusResponse::decode(reply)
        .ok()?
        .status
        .filter(|status| status.id == id)
}

fn append(reply: &[u8], fields: PodSandboxStatus) -> Bytes {
    [
        reply,
        &PodSandboxStatusResponse {
            status: Some(fields),
            ..Default::default()
        }
        .encode_to_vec(),
    ]
    .concat()
    .into()
}
