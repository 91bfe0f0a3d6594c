//! What happens to the node's services while pods churn.

use std::thread::sleep;
use std::time::Duration;

use crate::support::{api, janitor, node};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disruption {
    ProxyKilled,
    Containerd,
    Kubelet,
    ApiServer,
}

impl Disruption {
    pub const RESTARTS: [Self; 3] = [Self::Containerd, Self::Kubelet, Self::ApiServer];

    /// Returns when the service is back.
    pub fn strike(self, downtime: Duration) {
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
        }
    }
}
