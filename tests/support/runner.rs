//! Runs suites of scenarios, each suite on a node of its own, and gives every scenario its own verdict.

use std::cell::RefCell;
use std::io::{BufRead, BufReader};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;
use std::{env, fs, thread};

use libtest_mimic::{Arguments, Trial};

use super::shell::output;
use super::wait::slowness;
use super::{csi, node};

const NODE_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/node");
const NODES_AT_ONCE: usize = 5;
/// With more, an emulated node takes so long over a healthy pod that the pod counts as stuck.
const EMULATED_SCENARIOS_AT_ONCE: usize = 8;

type Verdict = Result<(), String>;

pub struct Scenario {
    name: &'static str,
    /// Takes the name for its pod.
    run: Box<dyn Fn(&str) + Send + Sync>,
}

impl Scenario {
    pub fn new(name: &'static str, run: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self {
            name,
            run: Box::new(run),
        }
    }
}

/// Names each scenario after its function.
#[macro_export]
macro_rules! scenarios {
    ($($module:ident::$function:ident),* $(,)?) => {
        vec![$($crate::support::runner::Scenario::new(stringify!($function), $module::$function)),*]
    };
}

pub struct Suite {
    name: &'static str,
    node: &'static str,
    pub minutes: u32,
    needs_a_guest: bool,
    needs_cgroup_v1: bool,
    is_slow: bool,
    prepare: fn(),
    rounds: Vec<Round>,
}

/// Scenarios that run at once.
struct Round {
    prepare: fn(),
    scenarios: Vec<Scenario>,
}

impl Suite {
    /// `prepare` starts the proxy and the kubelet. It runs before each round of scenarios.
    pub fn new(name: &'static str, prepare: fn()) -> Self {
        Self {
            name,
            node: "",
            minutes: 15,
            needs_a_guest: false,
            needs_cgroup_v1: false,
            is_slow: false,
            prepare,
            rounds: vec![Round {
                prepare,
                scenarios: Vec::new(),
            }],
        }
    }

    /// Options for `scripts/node up`.
    pub fn node(self, node: &'static str) -> Self {
        Self { node, ..self }
    }

    /// It loads kernel modules or can hang the kernel, so it is listed as ignored anywhere but in `scripts/guest`.
    pub fn in_a_guest(self) -> Self {
        Self {
            needs_a_guest: true,
            ..self
        }
    }

    /// It is listed as ignored on a machine with cgroup v2 alone, and a line says why.
    pub fn with_cgroup_v1(self) -> Self {
        Self {
            needs_cgroup_v1: true,
            ..self
        }
    }

    /// It runs only with `--ignored`, or if a filter names it.
    pub fn slow(self) -> Self {
        Self {
            is_slow: true,
            ..self
        }
    }

    /// Adds scenarios to the last round.
    pub fn together(mut self, scenarios: Vec<Scenario>) -> Self {
        self.rounds
            .last_mut()
            .expect("a first round")
            .scenarios
            .extend(scenarios);
        self
    }

    /// Adds scenarios that disturb the whole node, and so get a round each.
    pub fn in_turn(mut self, scenarios: Vec<Scenario>) -> Self {
        let prepare = self.prepare;
        self.rounds
            .extend(scenarios.into_iter().map(|scenario| Round {
                prepare,
                scenarios: vec![scenario],
            }));
        self
    }

    /// Begins a new round, and from it on prepares the node in this way.
    pub fn then(mut self, prepare: fn()) -> Self {
        self.rounds.push(Round {
            prepare,
            scenarios: Vec::new(),
        });
        Self { prepare, ..self }
    }
}

pub fn main(suites: Vec<Suite>) -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.as_slice() {
        [role] if role == csi::ROLE => csi::serve(),
        [role, suite, chosen @ ..] if role == "--inside" => {
            run_inside(
                suites
                    .iter()
                    .find(|each| each.name == suite)
                    .expect("a suite's name"),
                chosen,
            );
            ExitCode::SUCCESS
        }
        _ => run_outside(suites),
    }
}

/// A suite's chosen scenarios, each with the place for its verdict.
struct Job {
    suite: &'static str,
    node: &'static str,
    minutes: u32,
    needs_a_guest: bool,
    verdicts: Vec<(&'static str, Arc<OnceLock<Verdict>>)>,
}

fn run_outside(suites: Vec<Suite>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    let is_in_a_guest = env::var_os("CRI_JANITOR_TEST_GUEST").is_some();
    let mut trials = Vec::new();
    let mut jobs = Vec::new();
    for suite in suites {
        let lacks_cgroup_v1 =
            suite.needs_cgroup_v1 && Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
        if lacks_cgroup_v1 {
            eprintln!("suite {} is ignored: it needs cgroup v1", suite.name);
        }
        let Suite {
            name,
            node,
            minutes,
            needs_a_guest,
            ..
        } = suite;
        let cannot_run = lacks_cgroup_v1 || (needs_a_guest && !is_in_a_guest);
        if cannot_run && (arguments.ignored || arguments.include_ignored) {
            continue;
        }
        let mut job = Job {
            suite: name,
            node,
            minutes,
            needs_a_guest,
            verdicts: Vec::new(),
        };
        for scenario in suite.rounds.iter().flat_map(|round| &round.scenarios) {
            let verdict = Arc::new(OnceLock::<Verdict>::new());
            let awaited = verdict.clone();
            let trial = Trial::test(format!("{}::{}", suite.name, scenario.name), move || {
                Ok(awaited.wait().clone()?)
            })
            .with_ignored_flag(cannot_run || (suite.is_slow && arguments.filter.is_none()));
            if !arguments.list
                && !arguments.is_filtered_out(&trial)
                && !arguments.is_ignored(&trial)
            {
                job.verdicts.push((scenario.name, verdict));
            }
            trials.push(trial);
        }
        jobs.extend((!job.verdicts.is_empty()).then_some(job));
    }
    let nodes = arguments
        .test_threads
        .unwrap_or(NODES_AT_ONCE.div_ceil(slowness() as usize));
    // A trial only waits for its verdict; with a thread each, verdicts are printed as they come.
    arguments.test_threads = Some(trials.len());
    let jobs = Mutex::new(jobs.into_iter());
    let next_job = || jobs.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..nodes {
            scope.spawn(|| std::iter::from_fn(next_job).for_each(|job| job.run()));
        }
        libtest_mimic::run(&arguments, trials).exit_code()
    })
}

fn node_script() -> Command {
    let mut command = Command::new(NODE_SCRIPT);
    // Each program would search all of Cargo's library path, and the idle threads of Go programs would spin.
    command.env_remove("LD_LIBRARY_PATH").env("GOMAXPROCS", "1");
    command
}

impl Job {
    fn run(&self) {
        let failure = self
            .run_on_a_node()
            .err()
            .unwrap_or_else(|| "the suite ended early".into());
        for (_, verdict) in &self.verdicts {
            verdict.get_or_init(|| Err(failure.clone()));
        }
    }

    fn run_on_a_node(&self) -> Verdict {
        let started = Instant::now();
        // The last of two options wins.
        let options = format!(
            "{} {}",
            env::var("CRI_JANITOR_TEST_NODE").unwrap_or_default(),
            self.node
        );
        let folder = output(node_script().arg("up").args(options.split_whitespace()))?;
        let relayed = self
            .relay_verdicts(&folder)
            .map_err(|error| error.to_string());
        let logs = Path::new(env!("CARGO_TARGET_TMPDIR"))
            .join("node-logs")
            .join(self.suite);
        let saved = fs::create_dir_all(&logs).and_then(|()| {
            let mut files = fs::read_dir(Path::new(&folder).join("log"))?
                .flatten()
                .filter(|log| log.path().is_file());
            files.try_for_each(|log| fs::copy(log.path(), logs.join(log.file_name())).map(drop))
        });
        // The kernel can take for ever to end NFS servers, so such a node ends with its guest.
        let down = match self.needs_a_guest {
            true => Ok(String::new()),
            false => output(node_script().args(["down", &folder])),
        };
        eprintln!(
            "suite {} took {:.0?}; logs in {}",
            self.suite,
            started.elapsed(),
            logs.display()
        );
        if let Err(error) = down.and(saved.map_err(|error| error.to_string())) {
            eprintln!("suite {}: cleaning up: {error}", self.suite);
        }
        relayed
    }

    fn relay_verdicts(&self, folder: &str) -> std::io::Result<()> {
        let mut inside = (node_script().args(["exec", folder, "timeout", "-sKILL"]))
            .arg(format!("{}m", self.minutes * slowness()))
            .arg(env::current_exe()?)
            .args(["--inside", self.suite])
            .args(self.verdicts.iter().map(|(name, _)| name))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()?;
        for line in BufReader::new(inside.stdout.take().expect("piped")).lines() {
            let (name, verdict): (String, Verdict) = serde_json::from_str(&line?)?;
            if let Some((_, place)) = self.verdicts.iter().find(|(each, _)| *each == name) {
                place.get_or_init(|| verdict);
            }
        }
        inside.wait().map(drop)
    }
}

thread_local! {
    static PANIC: RefCell<String> = const { RefCell::new(String::new()) };
    static SUBJECTS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// If this thread's scenario fails, the log lines that hold `text` are shown.
pub fn show_logs_about(text: &str) {
    SUBJECTS.with_borrow_mut(|subjects| subjects.push(text.into()));
}

fn run_inside(suite: &Suite, chosen: &[String]) {
    node::assert_inside();
    panic::set_hook(Box::new(|panic| PANIC.set(panic.to_string())));
    let is_chosen = |scenario: &&Scenario| chosen.iter().any(|name| name == scenario.name);
    let run = |scenario: &Scenario, prepared: Verdict| {
        let pod = scenario.name.replace('_', "-");
        let started = Instant::now();
        let verdict = prepared.and_then(|()| attempt(|| (scenario.run)(&pod)));
        let failure = verdict
            .as_ref()
            .err()
            .map(|failure| format!(" and failed: {failure}"))
            .unwrap_or_default();
        node::note(&format!(
            "{} took {:.1?}{failure}",
            scenario.name,
            started.elapsed()
        ));
        println!("{}", serde_json::json!([scenario.name, verdict]));
    };
    for round in suite
        .rounds
        .iter()
        .filter(|round| round.scenarios.iter().any(|scenario| is_chosen(&scenario)))
    {
        let prepared = attempt(round.prepare);
        let waiting = Mutex::new(round.scenarios.iter().filter(is_chosen));
        let next = || waiting.lock().unwrap().next();
        // Each scenario gets a new thread, since it keeps settings there.
        let run_next =
            |scenario| thread::scope(|scope| drop(scope.spawn(|| run(scenario, prepared.clone()))));
        thread::scope(|scope| {
            for _ in 0..if slowness() > 1 {
                EMULATED_SCENARIOS_AT_ONCE
            } else {
                round.scenarios.len()
            } {
                scope.spawn(|| std::iter::from_fn(next).for_each(run_next));
            }
        });
    }
}

/// A failure comes with the log lines about the pods that the step made.
pub fn attempt(step: impl FnOnce()) -> Verdict {
    SUBJECTS.take();
    catch(step).map_err(|failure| format!("{failure}\n{}", node::log_excerpts(&SUBJECTS.take())))
}

/// Turns a failed assertion into its message.
pub fn catch(step: impl FnOnce()) -> Verdict {
    panic::catch_unwind(AssertUnwindSafe(step)).map_err(|_| PANIC.take())
}
