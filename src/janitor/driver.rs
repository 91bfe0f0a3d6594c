//! Puts the planner's question to a CSI driver, and keeps the answer for the next look.

use std::time::Duration;

use tokio::task::JoinHandle;

use super::repair::{Attempt, PodRepairs};
use super::{Janitor, blocking};
use crate::act::driver;
use crate::model::{Action, DriverAnswer, Finding, Outcome};
use crate::report::EventTarget;
use crate::store::action_log::Entry;

/// A driver that is done answers at once. For any other the call goes on, and nobody waits for it.
const WAIT: Duration = Duration::from_secs(3);

impl Janitor {
    pub(super) fn ask_driver(&self, target: &EventTarget, query: (Finding, u32)) -> Option<JoinHandle<Vec<Attempt>>> {
        let (Some(pod), Some(Action::AskDriver(_, mount, volume))) = (&query.0.pod, query.0.action()) else {
            return None;
        };
        let (janitor, uid, mount, volume) = (self.clone(), pod.uid.clone(), mount.clone(), volume.clone());
        self.observer.note_drivers_answer(&uid, &mount, DriverAnswer::Pending);
        let (action_log, finding) = (self.action_log.clone(), query.0.clone());
        let repairs_of_pod = PodRepairs { target: target.clone(), findings: vec![query] };
        let ask = async move {
            let root = &janitor.observer.settings.kubelet_root;
            let (answer, outcome) = match blocking(move || action_log.append([Entry::intent(&finding)])).await {
                // The answer changes nothing by itself: the next look decides what follows from it.
                Ok(()) => (
                    driver::unpublish(root, &volume, &root.join("pods").join(&uid).join(&mount)).await,
                    Outcome::Unneeded,
                ),
                Err(error) => (DriverAnswer::Busy("it could not be asked".into()), Outcome::Failed(error.to_string())),
            };
            janitor.observer.note_drivers_answer(&uid, &mount, answer);
            janitor.conclude(vec![repairs_of_pod], vec![outcome]).await
        };
        let asked = tokio::spawn(ask);
        Some(tokio::spawn(async {
            tokio::time::timeout(WAIT, asked).await.ok().and_then(Result::ok).unwrap_or_default()
        }))
    }
}
