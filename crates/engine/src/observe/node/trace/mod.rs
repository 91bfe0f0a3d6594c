//! Reads what the processes around a stuck pod wait for. It changes nothing, and runs in a worker, since reading another
//! process can block.
//!
//! What decides a kill must be read whole, or the trace fails. What only words a message is left out if it cannot be read.

mod disks;
mod family;
mod open_files;
mod runtime_state;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::VecDeque;
use std::io;

use serde::{Deserialize, Serialize};

use family::Family;
use planner::model::{NodePath, PodTrace, Service, Trace, Waiter};
use waits::Waits;

/// For each pod, and for the node's services together.
const MOST_PROCESSES: usize = 64;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Request {
    pub subjects: Vec<Subject>,
    pub kubelet_root: NodePath,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub uid: String,
    pub tasks: Vec<TaskFacts>,
    /// Its processes that were killed or are exiting.
    pub dying: Vec<i32>,
    pub is_finished: bool,
    /// The runtime may be making a sandbox that it does not list yet.
    pub may_be_starting: bool,
    pub is_in_a_vm: bool,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskFacts {
    pub id: String,
    pub init: Option<i32>,
    /// The runtime lists it as running.
    pub is_running: bool,
    /// Only where containerd's shim runs it.
    pub bundle: Option<NodePath>,
}

pub fn trace(request: Request, reply: &mut dyn FnMut(Result<Trace, String>)) {
    reply(read(&request).map_err(|error| error.to_string()));
}

fn read(request: &Request) -> io::Result<Trace> {
    let family = Family::read()?;
    let runtime_files: Vec<_> = (family.services(Service::Runtime))
        .flat_map(open_files::of)
        .map(|(_, path)| path)
        .collect();
    let mut trace = Trace {
        unwritable: disks::unwritable(&request.kubelet_root, &runtime_files),
        ..Trace::default()
    };
    for subject in &request.subjects {
        let own = PodTrace {
            undrained: runtime_state::undrained(subject, &runtime_files),
            stateless: runtime_state::stateless(subject)?,
            ..family.of_pod(subject)?
        };
        trace.pods.insert(subject.uid.clone(), own);
    }
    let follows_output = trace.pods.values().any(|own| !own.undrained.is_empty());
    let waits = Waits::new(&family, follows_output);
    let services = [Service::Kubelet, Service::Runtime].map(|it| family.services(it));
    add(
        &mut trace,
        &family,
        &waits,
        services.into_iter().flatten().collect(),
    )?;
    for subject in &request.subjects {
        let own = &trace.pods[&subject.uid];
        let first = (own.shims.iter().copied())
            .chain(own.helpers.iter().map(|helper| helper.pid))
            .chain(subject.dying.iter().copied().take(MOST_PROCESSES / 4))
            .collect();
        add(&mut trace, &family, &waits, first)?;
    }
    Ok(trace)
}

/// Adds these processes, then those that they wait for, and so on.
fn add(
    trace: &mut Trace,
    family: &Family,
    waits: &Waits,
    mut pending: VecDeque<i32>,
) -> io::Result<()> {
    let most = trace.processes.len() + MOST_PROCESSES;
    while let Some(pid) = pending.pop_front().filter(|_| trace.processes.len() < most) {
        if trace.processes.contains_key(&pid) {
            continue;
        }
        let Some(waiter) = family.describe(pid)? else {
            continue;
        };
        let waits = waits.of(&waiter);
        pending.extend(waits.iter().flat_map(|wait| &wait.on));
        trace.processes.insert(pid, Waiter { waits, ..waiter });
    }
    Ok(())
}
