//! Every field in `crates/engine/proto/cri.proto` has the name, number and type that it has in the whole CRI of `k8s-cri`.

use prost::Message;
use serde_json::{Value, json};

/// Decodes bytes as a message of this name, in each version of CRI that has it.
fn decode(name: &str, bytes: &[u8]) -> [Value; 2] {
    macro_rules! by_name {
        ($($message:ident)*) => {
            match name.replace("IP", "Ip").as_str() {
                $(stringify!($message) => [
                    json!(k8s_cri::v1::$message::decode(bytes).unwrap()),
                    json!(k8s_cri::v1alpha2::$message::decode(bytes).unwrap()),
                ],)*
                _ => panic!("add {name} to this list"),
            }
        };
    }
    by_name! {
        VersionRequest VersionResponse StatusRequest StatusResponse RuntimeStatus RuntimeCondition
        PodSandboxMetadata PodSandboxConfig RunPodSandboxRequest RunPodSandboxResponse StopPodSandboxRequest
        RemovePodSandboxRequest PodSandboxStatusRequest PodSandboxStatusResponse PodSandboxStatus
        PodSandboxNetworkStatus PodIp LinuxPodSandboxStatus Namespace NamespaceOption ListPodSandboxRequest
        PodSandboxFilter ListPodSandboxResponse PodSandbox ContainerMetadata ImageSpec StopContainerRequest
        RemoveContainerRequest ContainerStatusRequest ContainerStatusResponse ContainerStatus Mount
        ListContainersRequest ContainerFilter ListContainersResponse Container PodSandboxStateValue
        CreateContainerRequest ContainerStateValue ImageStatusRequest ImageStatusResponse Image
    }
}

fn enum_value(name: &str) -> Option<i32> {
    use k8s_cri::v1::{ContainerState, NamespaceMode, PodSandboxState};
    (PodSandboxState::from_str_name(name).map(i32::from))
        .or(ContainerState::from_str_name(name).map(i32::from))
        .or(NamespaceMode::from_str_name(name).map(i32::from))
}

/// A value of this type: its wire type, its bytes, and what it reads as in one version.
fn sample(kind: &[&str], version: usize) -> (u8, Vec<u8>, Value) {
    match kind {
        ["string"] => (2, b"\x01x".into(), json!("x")),
        ["bool"] => (0, vec![1], json!(true)),
        ["int32" | "int64" | "uint32" | "PodSandboxState" | "ContainerState" | "NamespaceMode"] => {
            (0, vec![1], json!(1))
        }
        ["map<string,", "string>"] => (2, b"\x06\x0a\x01k\x12\x01v".into(), json!({"k": "v"})),
        ["repeated", message] => (2, vec![0], json!([decode(message, &[])[version]])),
        [message] => (2, vec![0], decode(message, &[])[version].clone()),
        _ => panic!("add a sample of {kind:?}"),
    }
}

#[test]
fn the_subset_fits_v1_and_v1alpha2() {
    let mut message = "";
    let mut fields = 0;
    let mut only_v1 = vec![];
    for line in include_str!("../../crates/engine/proto/cri.proto").lines() {
        match line
            .trim_end_matches(';')
            .split_whitespace()
            .collect::<Vec<_>>()[..]
        {
            ["message", name, "{"] => message = name,
            ["syntax" | "//", ..] => {}
            [name, "=", number] => assert_eq!(enum_value(name), number.parse().ok(), "{name}"),
            [ref kind @ .., name, "=", number] => {
                fields += 1;
                for version in [0, 1] {
                    let (wire_type, value, expected) = sample(kind, version);
                    let mut bytes = vec![];
                    prost::encode_length_delimiter(
                        number.parse::<usize>().unwrap() << 3 | wire_type as usize,
                        &mut bytes,
                    )
                    .unwrap();
                    bytes.extend(value);
                    match decode(message, &bytes)[version].get(name) {
                        None if version == 1 => only_v1.push(name),
                        read => assert_eq!(read, Some(&expected), "{message}.{name}"),
                    }
                }
            }
            _ => {}
        }
    }
    assert!(fields > 90, "only {fields} fields were read");
    assert_eq!(only_v1, ["containers_statuses", "timestamp"]);
}
