//! Who is who among the node's processes: its services, and a pod's shims, helpers and descendants.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;
use std::{fs, io};

use super::Subject;
use crate::kernel::process::{self, Stat};
use crate::kernel::{cgroup, worker};
use crate::kubelet;
use planner::model::{
    Descendant, Helper, PodRef, PodTrace, Process, Service, Waiter, is_an_unmount,
};

/// One that is younger is only at work.
const HELPER_LASTS: Duration = Duration::from_secs(2);
const RUNTIMES: [&str; 4] = ["containerd", "crio", "dockerd", "cri-dockerd"];
/// An old kubelet measures volumes with these, and no pod waits for that.
const MEASURING: [&str; 3] = ["du", "find", "nice"];
/// The kernel cuts a process's name to this length.
const LONGEST_COMMAND: usize = 15;

pub struct Family {
    all: BTreeMap<i32, Stat>,
    children: HashMap<i32, Vec<i32>>,
    services: BTreeMap<i32, Service>,
    /// Each with its arguments, among which is the ID of the task that it serves.
    shims: Vec<(i32, Vec<String>)>,
    /// The host's mount namespace.
    host: u64,
}

impl Family {
    pub fn read() -> io::Result<Self> {
        let mut all = BTreeMap::from_iter(process::each(process::stat)?);
        all.retain(|_, stat| {
            !stat.is_kernel_thread && stat.process.command.as_bytes() != worker::NAME.to_bytes()
        });
        let mut family = Self {
            all,
            children: HashMap::new(),
            services: BTreeMap::new(),
            shims: Vec::new(),
            host: process::own_namespace("mnt")?,
        };
        for (pid, stat) in &family.all {
            family.children.entry(stat.parent).or_default().push(*pid);
            let service = family.service(stat)?;
            family.services.extend(service.map(|it| (*pid, it)));
            if service == Some(Service::Shim) {
                family.shims.push((*pid, arguments(*pid)?));
            }
        }
        Ok(family)
    }

    /// Any pod can take one of these names, or run a runtime of its own.
    fn service(
        &self,
        Stat {
            process, parent, ..
        }: &Stat,
    ) -> io::Result<Option<Service>> {
        let Process { pid, command, .. } = process;
        // A child has its parent's name until it runs its own program.
        let is_a_fork = (self.all.get(parent)).is_some_and(|it| it.process.command == *command);
        Ok(match command.as_str() {
            _ if *pid == 1 => Some(Service::Init),
            _ if is_a_fork || process.state == 'Z' => None,
            "containerd-shim" | "conmon" if self.is_on_the_host(*pid)? => {
                // The same program runs for a moment to start or to clean up after a shim.
                let is_brief = |word: &String| word == "start" || word == "delete";
                (!arguments(*pid)?.iter().any(is_brief)).then_some(Service::Shim)
            }
            name if RUNTIMES.contains(&name) && self.is_on_the_host(*pid)? => {
                Some(Service::Runtime)
            }
            name if kubelet::may_run_in(name) && pod_of(*pid)?.is_none() => Some(Service::Kubelet),
            _ => None,
        })
    }

    fn is_on_the_host(&self, pid: i32) -> io::Result<bool> {
        Ok(process::namespace(pid, "mnt")? == Some(self.host))
    }

    pub fn all(&self) -> impl Iterator<Item = &Process> {
        self.all.values().map(|stat| &stat.process)
    }

    pub fn parent(&self, pid: i32) -> Option<i32> {
        Some(self.all.get(&pid)?.parent)
    }

    pub fn children(&self, pid: i32) -> impl Iterator<Item = &Process> + use<'_> {
        let children = self.children.get(&pid).into_iter().flatten();
        children.map(|child| &self.all[child].process)
    }

    pub fn services(&self, wanted: Service) -> impl Iterator<Item = i32> + use<'_> {
        let all = self.services.iter();
        all.filter_map(move |(pid, service)| (*service == wanted).then_some(*pid))
    }

    /// Without its waits. None if it has ended.
    pub fn describe(&self, pid: i32) -> io::Result<Option<Waiter>> {
        let Some(mut process) = process::describe(pid)? else {
            return Ok(None);
        };
        let pod = pod_of(pid)?;
        // A pod's arguments may be secrets.
        if process.command.len() == LONGEST_COMMAND && pod.is_none() {
            let words = arguments(pid)?;
            let mut names = words.iter().take(2).filter_map(|it| it.rsplit('/').next());
            let whole =
                names.find(|name| name.starts_with(&process.command) && !name.contains(' '));
            process.command = whole.map_or(process.command, Into::into);
        }
        Ok(Some(Waiter {
            process,
            pod: pod.map(PodRef::unnamed),
            service: self.services.get(&pid).copied(),
            waits: Vec::new(),
        }))
    }

    pub fn of_pod(&self, subject: &Subject) -> io::Result<PodTrace> {
        let serves_it = |words: &[String]| subject.tasks.iter().any(|it| words.contains(&it.id));
        let (listed, others): (Vec<_>, Vec<_>) =
            self.shims.iter().partition(|(_, words)| serves_it(words));
        let mut shims: Vec<_> = listed.iter().map(|(pid, _)| *pid).collect();
        // Before the shims that are only guessed at, since these may be killed.
        let descendants = self.descendants(subject, &shims)?;
        for (pid, _) in others.iter().filter(|_| subject.may_be_starting) {
            if mentions(*pid, "cwd/config.json", &[&subject.uid])? {
                shims.push(*pid);
            }
        }
        Ok(PodTrace {
            helpers: self.helpers(subject, &shims)?,
            shims,
            descendants,
            ..PodTrace::default()
        })
    }

    /// What a privileged pod has started in the host's mount namespace or in another pod may serve others, and is spared.
    fn descendants(&self, subject: &Subject, shims: &[i32]) -> io::Result<Vec<Descendant>> {
        let mut pending: Vec<_> = shims.iter().flat_map(|it| self.children(*it)).collect();
        for init in (subject.tasks.iter()).filter_map(|task| self.all.get(&task.init?)) {
            // With its shim gone, only a PID file names it, and that PID may have been reused.
            if !shims.contains(&init.parent) && mounts_a_file_of(init.process.pid, &subject.uid)? {
                pending.push(&init.process);
            }
        }
        let mut by_namespace = HashMap::new();
        for task in &subject.tasks {
            let init = task.init.and_then(|pid| self.all.get(&pid));
            let namespace = init.map_or(Ok(None), |init| mount_namespace(&init.process))?;
            by_namespace.extend(namespace.map(|namespace| (namespace, task.id.clone())));
        }
        let mut found = BTreeMap::<i32, Descendant>::new();
        while let Some(process) = pending.pop() {
            let is_anothers = pod_of(process.pid)?.is_some_and(|uid| uid != subject.uid);
            let namespace = mount_namespace(process)?;
            if is_anothers || namespace == Some(self.host) || found.contains_key(&process.pid) {
                continue;
            }
            let parents = self
                .parent(process.pid)
                .and_then(|pid| found.get(&pid)?.task.as_ref());
            let descendant = Descendant {
                task: (namespace.and_then(|it| by_namespace.get(&it)).or(parents)).cloned(),
                process: process.clone(),
            };
            found.insert(process.pid, descendant);
            pending.extend(self.children(process.pid));
        }
        Ok(found.into_values().collect())
    }

    fn helpers(&self, subject: &Subject, shims: &[i32]) -> io::Result<Vec<Helper>> {
        let ids = subject.tasks.iter().map(|task| &task.id);
        let names: Vec<_> = ids.chain([&subject.uid]).collect();
        let mut helpers = Vec::new();
        for Stat {
            process, parent, ..
        } in self.all.values()
        {
            let pid = process.pid;
            if process.state == 'Z' || self.services.contains_key(&pid) {
                continue;
            }
            let names_it = |file| mentions(pid, file, &names);
            let starter = self.services.get(parent);
            let is_an_unmount = subject.is_finished && is_an_unmount(&process.command);
            let is_a_helper = match starter {
                _ if is_an_unmount => names_it("cmdline")?,
                // A VM's processes are its shim's children for as long as it runs.
                Some(Service::Shim) => {
                    shims.contains(parent) && !subject.is_in_a_vm && self.is_on_the_host(pid)?
                }
                // A child that cannot even run its program holds up the whole runtime.
                Some(Service::Runtime) if process.command == self.all[parent].process.command => {
                    true
                }
                // CRI-O runs `runc exec` for as long as a session lasts.
                Some(Service::Runtime) => {
                    (names_it("cmdline")? || names_it("environ")?)
                        && !arguments(pid)?.contains(&"exec".into())
                }
                Some(Service::Kubelet) => {
                    !MEASURING.contains(&process.command.as_str())
                        && (names_it("cmdline")? || names_it("environ")?)
                }
                // When DEL times out, the runtime kills the plugin but not the one that it has delegated to.
                Some(Service::Init) => {
                    !subject.is_finished
                        && self.is_on_the_host(pid)?
                        && mentions(pid, "environ", &[&"CNI_COMMAND=DEL".into()])?
                        && names_it("environ")?
                }
                None => false,
            };
            if is_a_helper && has_lasted(process) {
                let is_for_a_volume = is_an_unmount || starter == Some(&Service::Kubelet);
                helpers.push(Helper {
                    pid,
                    is_for_a_volume,
                });
            }
        }
        helpers.sort_by_key(|helper| self.all[&helper.pid].process.started);
        Ok(helpers)
    }
}

/// None for a process that has let go of it on its way out.
fn mount_namespace(process: &Process) -> io::Result<Option<u64>> {
    process::namespace(process::live_thread(process)?.pid, "mnt")
}

pub fn has_lasted(process: &Process) -> bool {
    let age = process::start_time(process).map(|at| at.elapsed().unwrap_or_default());
    age.map_or(true, |age| age >= HELPER_LASTS)
}

fn arguments(pid: i32) -> io::Result<Vec<String>> {
    Ok(process::arguments(pid)?.unwrap_or_default())
}

/// Nothing of the file is kept, since an environment holds secrets.
fn mentions(pid: i32, file: &str, names: &[&String]) -> io::Result<bool> {
    let bytes = match process::read(pid, file, |path| fs::read(path)) {
        // A security profile can hide one process, which is then no helper that the runtime ran.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
        read => read?,
    };
    let bytes = bytes.unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    Ok(names.iter().any(|name| text.contains(*name)))
}

/// The kubelet binds `/etc/hosts` and the termination log from the pod's folder. A mount of the whole kubelet's root
/// shows that folder too, but only in its mount points.
fn mounts_a_file_of(pid: i32, uid: &str) -> io::Result<bool> {
    let table = crate::kernel::mountinfo::of(pid)?.unwrap_or_default();
    let mut mounts = table.all().iter();
    Ok(mounts.any(|mount| mount.root.has_component(uid) && !mount.point.has_component(uid)))
}

fn pod_of(pid: i32) -> io::Result<Option<String>> {
    Ok(cgroup::pod_in(&process::cgroups(pid)?.unwrap_or_default()))
}
