//! `free`: asks a pod's node to repair it, and waits for the reply.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::api::{Patch, PatchParams, PostParams};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use crate::{Session, arguments};
use cluster::api::{Api, Failure, Query};
use cluster::chain::{self, Kind};
use cluster::explanation::Explanation;
use cluster::free::{self, Outcome, Repair, Request, State};
use cluster::object::Object;
use cluster::published::{NODE_CONDITION, NodeReport};
use cluster::terminal::{BAD, GOOD, WARN, exit_code, one_line, styled};
use planner::model::Mode;

const POLL: Duration = Duration::from_secs(1);
/// A pod that was freed can go before its node has written the reply.
const POLLS_FOR_A_REPORT: u32 = 15;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    dry_run: bool,
    repairs: Vec<Repair>,
    omitted: usize,
    /// None if nothing is left but the kubelet's next try.
    left: Option<chain::Report>,
}

pub async fn run(session: &Session, arguments: &arguments::Free) -> Result<ExitCode> {
    let Session {
        api,
        kubectl,
        global,
    } = session;
    let target = session.target(&arguments.pod)?;
    ensure!(
        target.kind == Kind::Pod,
        "only a pod can be freed; `explain` names the pods that hold a {}",
        target.kind.word()
    );
    let before = chain::explain(api, kubectl, &target).await?;
    // Beside its replacement, a force-deleted pod of that name is meant.
    let is_meant = |pod: &&Explanation| {
        pod.kind == "pod" && [&pod.name, &pod.uid].contains(&&target.name) && pod.stuck
    };
    let pod = before.object.all().into_iter().find(is_meant).cloned();
    let pod = pod.with_context(|| {
        format!(
            "pod {} is not stuck: it is {}",
            target.name, before.object.state
        )
    })?;
    let mut report = Report {
        dry_run: arguments.dry_run,
        repairs: Vec::new(),
        omitted: 0,
        left: Some(before),
    };
    // No node can answer for a pod that has none, or whose node is gone.
    let is_beyond_reach = matches!(
        pod.cause.as_deref(),
        Some("node-unreachable" | "node-deleted")
    );
    if let Some(node) = pod.node.as_ref().filter(|_| !is_beyond_reach) {
        let outcome = ask(api, node, &pod, arguments).await?;
        report.repairs = outcome.repairs;
        report.omitted = outcome.omitted;
        report.left = match &outcome.left {
            Some(diagnosis) => Some(chain::explain_with(api, kubectl, &pod, diagnosis).await?),
            None => None,
        };
    }
    global.output.show(&report, text);
    Ok(exit_code(report.left.is_some()))
}

async fn ask(
    api: &Api,
    node: &str,
    pod: &Explanation,
    arguments: &arguments::Free,
) -> Result<Outcome> {
    let object = api.get(&Query::core("nodes"), node).await?;
    ensure!(
        object.is_some_and(|it| it.condition(NODE_CONDITION).is_some()),
        "cri-janitor does not run on node {node}"
    );
    let mode = if arguments.force {
        Mode::Force
    } else {
        Mode::Repair
    };
    let request = Request {
        node: node.into(),
        uid: pod.uid.clone(),
        dry_run: arguments.dry_run,
        user: user_name(api).await,
        time: api.now(),
    };
    let id = format!("{:016x}", fastrand::u64(..));
    let name = free::config_map(mode);
    let mut entries = expired_requests(api, name)
        .await
        .map_err(|failure| with_hint(failure, name))?;
    entries.insert(id.clone(), serde_json::to_string(&request)?.into());
    patch(api, name, entries.into())
        .await
        .map_err(|failure| with_hint(failure, name))?;

    let mut progress =
        format!("node {node} has not taken the request. Check that cri-janitor runs there");
    let outcome = tokio::select! {
        outcome = await_reply(api, node, pod, &id, &mut progress) => Ok(outcome),
        () = tokio::time::sleep(arguments.timeout) => Err("timed out"),
        _ = tokio::signal::ctrl_c() => Err("interrupted"),
    };
    if let Err(failure) = patch(api, name, json!({id: null})).await {
        eprintln!("kubectl janitor: the request stays until it expires: {failure}");
    }
    outcome.map_err(|what| anyhow!("{what}: {progress}"))?
}

/// `progress` says how far it has come, for when the wait is given up.
async fn await_reply(
    api: &Api,
    node: &str,
    pod: &Explanation,
    id: &str,
    progress: &mut String,
) -> Result<Outcome> {
    let mut polls_without_the_pod = 0;
    loop {
        tokio::time::sleep(POLL).await;
        let object = match api.get(&Query::core("nodes"), node).await {
            Ok(object) => object.with_context(|| format!("node {node} was deleted"))?,
            Err(failure) => {
                *progress = format!("the node may have the request, but: {failure}");
                continue;
            }
        };
        let report = NodeReport::of(&object).context("the node's report cannot be read")?;
        match report
            .replies
            .into_iter()
            .find(|reply| reply.id == id)
            .map(|reply| reply.state)
        {
            Some(State::Done(outcome)) => return Ok(outcome),
            Some(State::Failed(why)) => bail!("node {node}: {why}"),
            Some(State::Working) => {
                *progress = format!("node {node} is still at work, and goes on")
            }
            None if report.omitted == 0 && report.pods.iter().all(|it| it.id.uid != pod.uid) => {
                let listed = api
                    .get(&Kind::Pod.query(pod.namespace.as_deref()), &pod.name)
                    .await;
                polls_without_the_pod +=
                    u32::from(listed.is_ok_and(|it| it.is_none_or(|it| it.uid() != pod.uid)));
                ensure!(
                    polls_without_the_pod < POLLS_FOR_A_REPORT,
                    "the pod went before its node took the request"
                );
            }
            None => {}
        }
    }
}

fn config_maps() -> Query {
    Query::core("configmaps").within(free::NAMESPACE)
}

/// As entries of a patch that removes them.
async fn expired_requests(api: &Api, name: &str) -> Result<Map<String, Value>, Failure> {
    let map = api.get(&config_maps(), name).await?.unwrap_or_default();
    let is_current = |text: &Value| {
        serde_json::from_str::<Request>(text.text(""))
            .is_ok_and(|request| request.is_current(api.now()))
    };
    let expired = map["data"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, text)| !is_current(text));
    Ok(expired.map(|(id, _)| (id.clone(), Value::Null)).collect())
}

async fn patch(api: &Api, name: &str, entries: Value) -> Result<IgnoredAny, Failure> {
    let patch = Patch::Merge(json!({"data": entries}));
    let request = config_maps()
        .request()
        .patch(name, &PatchParams::default(), &patch);
    api.send(&format!("patch configmaps {name}"), request).await
}

/// Each ConfigMap has a role of the same name.
fn with_hint(failure: Failure, name: &str) -> anyhow::Error {
    let hint = match &failure {
        it if it.is_forbidden() => format!("this needs the role {name} in {}", free::NAMESPACE),
        it if it.is_not_found() => {
            "this needs the ConfigMap that cri-janitor's chart installs".into()
        }
        _ => "the request may not have been sent".into(),
    };
    anyhow!(failure).context(hint)
}

async fn user_name(api: &Api) -> String {
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let reviews = Query::of("authentication.k8s.io/v1", "selfsubjectreviews").request();
    let request = reviews.create(&PostParams::default(), review.to_string().into());
    // Kubernetes tells it from 1.28 on.
    let answer: Value = api
        .send("ask for the user's name", request)
        .await
        .unwrap_or_default();
    answer["status"]["userInfo"]["username"]
        .as_str()
        .unwrap_or("an unnamed user")
        .into()
}

fn text(report: &Report) -> String {
    let line = |repair: &Repair| {
        let what = one_line(&format!("{} ({})", repair.action, repair.cause));
        match &repair.error {
            Some(error) => format!("{} {what}: {}", styled(BAD, "Failed:"), one_line(error)),
            None if report.dry_run => format!("{} {what}", styled(WARN, "Would:")),
            None => format!("{} {what}", styled(GOOD, "Done:")),
        }
    };
    let mut repairs = Vec::from_iter(report.repairs.iter().map(line));
    repairs.extend((report.omitted > 0).then(|| format!("… and {} more", report.omitted)));
    if report.dry_run || repairs.is_empty() {
        repairs.push("Nothing was changed.".into());
    }
    let left = match &report.left {
        Some(left) => left.text(),
        None => styled(
            GOOD,
            "Nothing is left to do. The kubelet removes the pod within two minutes.",
        ),
    };
    format!("{}\n\n{left}", repairs.join("\n"))
}
