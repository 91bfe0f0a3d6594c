//! The threads in uninterruptible sleep that belong to a pod past its grace period or work for it, and the file that each waits on.
//!
//! It only words a message, and allows no repair. So what cannot be read is left out.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use super::Request;
use super::namespaces::{Member, Processes};
use crate::kernel::syscall::Syscall;
use crate::kernel::{mountinfo, process};
use planner::model::{Blocked, Device, NodePath, Process, printable};

pub fn find(request: &Request, processes: &Processes) -> Vec<Blocked> {
    let expired: Vec<_> = request
        .subjects
        .iter()
        .filter(|subject| subject.is_grace_expired)
        .collect();
    let named_in = |text: &str| {
        expired
            .iter()
            .find(|it| it.names.iter().any(|name| text.contains(name)))
            .map(|it| it.uid.clone())
    };
    let mut found = Vec::new();
    for Member { process, .. } in processes.all.iter().filter(|_| !expired.is_empty()) {
        let serves_pods =
            ["kubelet", "containerd", "crio", "dockerd"].contains(&process.command.as_str());
        let may_serve_one = process.state == 'D' || process.command == "containerd-shim";
        let by_arguments = || named_in(&process::arguments(process.pid).ok()??.join(" "));
        let owner = request
            .members
            .get(&process.pid)
            .cloned()
            .or_else(|| may_serve_one.then(by_arguments)?);
        if owner.is_none() && !serves_pods && process.state != 'D' {
            continue;
        }
        for thread in process::threads(process.pid)
            .unwrap_or_default()
            .iter()
            .filter(|thread| thread.state == 'D')
        {
            let blocked = describe(process, thread.pid);
            let uid = owner
                .clone()
                .or_else(|| named_in(&blocked.file.as_ref()?.0.to_string()));
            found.extend(uid.map(|uid| Blocked { uid, ..blocked }));
        }
    }
    found
}

fn describe(process: &Process, thread: i32) -> Blocked {
    let read =
        |file: &str| fs::read_to_string(format!("/proc/{thread}/{file}")).unwrap_or_default();
    let wait_channel = printable(read("wchan"));
    let stack = read("stack") + &wait_channel;
    // A freeze takes a per-CPU semaphore of the filesystem's. A move between cgroups waits for another such.
    let is_frozen_out = (stack.contains("percpu_rwsem_wait") || stack.contains("sb_start_write"))
        && !stack.contains("cgroup");
    let process = Process {
        state: 'D',
        wait_channel,
        ..process.clone()
    };
    let call = Syscall::of(thread);
    // Depending on the kernel, a writer stops as early as its open.
    let by_name = |call: &Syscall| is_frozen_out.then(|| Some((call.file()?.into(), None)))?;
    Blocked {
        uid: String::new(),
        process,
        is_frozen_out,
        file: call.and_then(|call| by_descriptor(thread, &call).or_else(|| by_name(&call))),
    }
}

fn by_descriptor(thread: i32, call: &Syscall) -> Option<(NodePath, Option<Device>)> {
    let fd = call.descriptor()?;
    let path = fs::read_link(format!("/proc/{thread}/fd/{fd}"))
        .ok()
        .filter(|path| path.as_os_str().as_bytes().starts_with(b"/"))?;
    let mount =
        process::mount_id_in(&fs::read_to_string(format!("/proc/{thread}/fdinfo/{fd}")).ok()?)?;
    let device = mountinfo::of(thread).ok()??.get(mount)?.device;
    Some((path.into(), Some(device)))
}
