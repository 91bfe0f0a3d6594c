//! A finalizer, and who is meant to remove it.

use serde_json::Value;

use crate::explanation::Finding;
use crate::kubectl::Kubectl;
use crate::object::Object;

pub const CAUSE: &str = "finalizer";
pub const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";
pub const ATTACHER: &str = "external-attacher/";
pub const VOLUME_PROTECTION: &str = "kubernetes.io/pv-protection";

/// By the start of the finalizer's name.
const OWNERS: [(&str, &str); 12] = [
    (
        "batch.kubernetes.io/job-tracking",
        "the Job controller in kube-controller-manager",
    ),
    (
        "foregroundDeletion",
        "the garbage collector, once the object's dependents are gone",
    ),
    (
        "orphan",
        "the garbage collector, once it has released the object's dependents",
    ),
    (
        CLAIM_PROTECTION,
        "kube-controller-manager, once no pod uses the claim",
    ),
    (
        VOLUME_PROTECTION,
        "kube-controller-manager, once no claim is bound to the volume",
    ),
    (
        "kubernetes.io/pv-controller",
        "kube-controller-manager, once it has deleted the disk",
    ),
    (
        "external-provisioner.volume.kubernetes.io/",
        "the CSI driver's provisioner, once it has deleted the disk",
    ),
    (
        ATTACHER,
        "the CSI driver's attacher, once the disk is detached",
    ),
    ("snapshot.storage.kubernetes.io/", "the snapshot controller"),
    (
        "service.kubernetes.io/load-balancer-cleanup",
        "the cloud controller manager, once the load balancer is deleted",
    ),
    (
        "resource.kubernetes.io/delete-protection",
        "kube-controller-manager, once the claim is deallocated",
    ),
    ("kueue.x-k8s.io/", "Kueue"),
];

/// Whether the command that removes a finalizer is shown.
#[derive(Clone, Copy)]
pub enum Removal {
    Offered,
    /// In these words.
    Unsafe(&'static str),
}

impl Removal {
    /// For any object but a pod.
    pub fn of(finalizer: &str) -> Self {
        match finalizer {
            CLAIM_PROTECTION | VOLUME_PROTECTION => {
                Self::Unsafe("the disk could be deleted while it is in use")
            }
            _ if finalizer.starts_with(ATTACHER) => {
                Self::Unsafe("the disk would stay attached, and Kubernetes would not know")
            }
            _ => Self::Offered,
        }
    }
}

pub fn find(
    kind: &str,
    object: &Value,
    name: &str,
    removal: Removal,
    kubectl: &Kubectl,
) -> Finding {
    let finding = describe(object, name);
    match removal {
        Removal::Offered => offer(finding, kubectl.remove_finalizer(kind, object, name)),
        Removal::Unsafe(why) => finding.advise(&format!("Do not remove it by hand: {why}")),
    }
}

pub fn describe(object: &Value, name: &str) -> Finding {
    let known = OWNERS.iter().find(|(start, _)| name.starts_with(start));
    let owner = match (known, manager(object, name)) {
        (Some((_, owner)), _) => format!("It is removed by {owner}"),
        (None, Some(manager)) => format!("It was added by {manager}, according to managedFields"),
        (None, None) => "Nothing tells who added it".into(),
    };
    Finding::new(CAUSE, format!("It waits for the finalizer {name}. {owner}")).about(name)
}

pub fn offer(finding: Finding, command: Option<String>) -> Finding {
    finding.advise_to_run(
        "Mend the controller that owns it. If that is gone for good, remove the finalizer, which skips its clean-up",
        command,
    )
}

fn manager<'a>(object: &'a Value, finalizer: &str) -> Option<&'a str> {
    let key = format!("v:{}", Value::from(finalizer));
    let mut entries = object.items("/metadata/managedFields").iter();
    let entry = entries.find(|it| {
        it["fieldsV1"]["f:metadata"]["f:finalizers"]
            .get(&key)
            .is_some()
    });
    entry?["manager"].as_str()
}
