//! What happens to the node and its services while pods churn.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use crate::drills::node_wide;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{api, janitor, node};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disruption {
    ProxyKilled,
    Containerd,
    Kubelet,
    ApiServer,
    LargeList,
    FrozenStaticPod,
    EmptyLease,
}

impl Disruption {
    pub const RESTARTS: [Self; 3] = [Self::Containerd, Self::Kubelet, Self::ApiServer];
    pub const FAULTS: [Self; 3] = [Self::LargeList, Self::FrozenStaticPod, Self::EmptyLease];

    /// Returns when the node works again. `name` is for a pod.
    pub fn strike(self, name: &str, downtime: Duration) {
        node::note(&format!("disruption: {self:?}, down for {downtime:?}"));
        let stop = |service| {
            node::stop(service);
            sleep(downtime);
        };
        match self {
            Self::ProxyKilled => {
                janitor::kill();
                sleep(downtime);
                janitor::start(&[]);
            }
            Self::Containerd => {
                stop("containerd");
                node::start("containerd");
            }
            Self::Kubelet => {
                stop("kubelet");
                node::start_kubelet(janitor::SOCKET);
            }
            Self::ApiServer => {
                let _tests_wait = api::OUTAGE.write();
                stop("apiserver");
                node::start("apiserver");
            }
            Self::LargeList => {
                let pod = Spec::secret(name).start();
                node_wide::push_the_list_over_its_limit(&pod);
                pod.delete();
                until("the pod with the pile goes", || pod.object().is_none());
            }
            Self::FrozenStaticPod => {
                let old = node_wide::frozen_static_pod(name);
                let new = format!("{name}-2");
                node_wide::write_manifest(name, &new, "");
                until("its new version runs", || node_wide::runs(&new));
                fs::remove_file(format!("/etc/kubernetes/manifests/{name}.yaml")).unwrap();
                until("the static pod goes", || {
                    !node_wide::runs(&new) && !old.dir.exists()
                });
            }
            // The leases are counted at the end.
            Self::EmptyLease => drop(node_wide::empty_lease()),
        }
    }
}
