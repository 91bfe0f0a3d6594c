//! `kubectl janitor`: tells from the API why something is stuck in Terminating, with the operator's own credentials.

mod arguments;
mod completion;
mod exec;
mod free;
mod output;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;

use arguments::{Cli, Command, Global};
use cluster::api::Api;
use cluster::chain::{self, Target, check_name};
use cluster::kubectl::Kubectl;
use cluster::status::{self, Scope, Snapshot};
use cluster::terminal::{exit_code, one_line};
use output::{Changes, Output};

/// A chain has objects of any kind, so it is read anew and not watched.
const EXPLAIN_INTERVAL: Duration = Duration::from_secs(5);

/// The cluster that is asked.
struct Session {
    api: Api,
    kubectl: Kubectl,
    global: Global,
}

pub fn main() -> ExitCode {
    let cli = completion::called_by_kubectl().unwrap_or_else(Cli::parse);
    let output = cli.global.output;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(run(cli));
        // A thread may be blocked on a name server or a credential plugin.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| {
        let message = one_line(&format!("{error:#}"));
        eprintln!("kubectl janitor: {message}");
        output.show_error(&message);
        ExitCode::FAILURE
    })
}

async fn run(Cli { global, command }: Cli) -> Result<ExitCode> {
    match command {
        Command::Status(arguments) => Session::connect(global).await?.status(arguments).await,
        Command::Explain(arguments) => Session::connect(global).await?.explain(arguments).await,
        Command::Free(arguments) => free::run(&Session::connect(global).await?, &arguments).await,
        Command::Log(arguments) => exec::log(&Session::connect(global).await?, &arguments).await,
        Command::Completion { shell } => Ok(completion::print_script(shell)),
        Command::Complete { words } => Ok(completion::print_candidates(&words).await),
    }
}

impl Session {
    async fn connect(global: Global) -> Result<Self> {
        for name in global.namespace.iter().chain([&global.agent_namespace]) {
            check_name(name)?;
        }
        let client =
            cluster::client::operator_client(global.kubeconfig.clone(), global.context.clone());
        Ok(Self {
            api: Api::new(client.await?, global.request_timeout),
            kubectl: Kubectl::new(global.kubeconfig.as_deref(), global.context.as_deref()),
            global,
        })
    }

    fn target(&self, text: &str) -> Result<Target> {
        let namespace = self.global.namespace.as_deref();
        Target::parse(text, namespace.unwrap_or(self.api.default_namespace()))
    }

    async fn status(&self, arguments: arguments::Status) -> Result<ExitCode> {
        let Self {
            api,
            kubectl,
            global,
        } = self;
        arguments.node.as_deref().map(check_name).transpose()?;
        if let Some(node) = arguments.node.as_ref().filter(|_| arguments.exec) {
            return exec::in_agent(self, node, &["status".into()]).await;
        }
        let namespace = global
            .namespace
            .clone()
            .filter(|_| !arguments.all_namespaces);
        let may_fall_back = namespace.is_none() && !arguments.all_namespaces;
        let scope = Scope {
            namespace,
            node: arguments.node,
            labels: arguments.selector,
            fallback_namespace: may_fall_back.then(|| api.default_namespace().into()),
        };
        let text = match global.output {
            Output::Wide => status::Report::wide_text,
            _ => status::Report::text,
        };
        if arguments.watch {
            let mut changes = Changes::new(global.output);
            let show = |report: &status::Report| changes.show(report.outline(), report, text);
            status::watch(api, &scope, kubectl, show).await?;
            return Ok(ExitCode::FAILURE);
        }
        let report = status::Report::new(&Snapshot::load(api, &scope).await?, kubectl, api.now());
        global.output.show(&report, text);
        Ok(exit_code(!report.is_all_well()))
    }

    async fn explain(&self, arguments: arguments::Explain) -> Result<ExitCode> {
        if let Some(name) = &arguments.name {
            let kind = &arguments.target;
            ensure!(
                chain::Kind::named(kind).is_some(),
                "{kind:?} is not pod, namespace, pvc, pv or node, so {name:?} cannot follow it"
            );
        }
        let words = Vec::from_iter(
            [&arguments.target]
                .into_iter()
                .chain(&arguments.name)
                .cloned(),
        );
        let target = self.target(&words.join("/"))?;
        if arguments.exec || arguments.bundle || arguments.node.is_some() {
            return exec::explain(self, &target, &arguments).await;
        }
        let explain = || chain::explain(&self.api, &self.kubectl, &target);
        let mut report = explain().await?;
        if !arguments.watch {
            self.global.output.show(&report, chain::Report::text);
            return Ok(exit_code(!report.is_all_well()));
        }
        let mut changes = Changes::new(self.global.output);
        loop {
            let outline = format!("{} {:?}", report.object.outline(), report.unknown);
            if changes
                .show(outline, &report, chain::Report::text)
                .is_break()
            {
                return Ok(ExitCode::FAILURE);
            }
            tokio::time::sleep(EXPLAIN_INTERVAL).await;
            match explain().await {
                Ok(next) => report = next,
                Err(error) if error.is::<chain::NotFound>() => {
                    eprintln!(
                        "{}/{} is gone from the API.",
                        target.kind.word(),
                        target.name
                    );
                    return Ok(ExitCode::SUCCESS);
                }
                Err(error) => report.unknown = vec![format!("this may be out of date: {error:#}")],
            }
        }
    }
}
