//! Draws the chain as a tree.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use super::Report;
use crate::explanation::Explanation;
use crate::terminal::{BAD, BOLD, FAINT, GOOD, WARN, age, styled, unknown_text};

/// Below any one object. The JSON has them all.
const SHOWN: usize = 10;

impl Report {
    pub fn text(&self) -> String {
        let mut parts = vec![lines(&self.object, &mut HashSet::new()).join("\n")];
        parts.extend(unknown_text(&self.unknown));
        parts.push(self.summary());
        parts.join("\n\n")
    }

    fn summary(&self) -> String {
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for root in &self.root_causes {
            by_cause.entry(&root.finding.cause).or_default().push(root);
        }
        let lines = by_cause.into_iter().map(|(cause, roots)| {
            let more = match roots.len() - 1 {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            format!(
                "{} {cause}, at {}/{}{more}",
                styled(BAD, "Root cause:"),
                roots[0].kind,
                roots[0].name
            )
        });
        match Vec::from_iter(lines).join("\n") {
            lines if !lines.is_empty() => lines,
            _ if !self.unknown.is_empty() => {
                styled(WARN, "No cause is seen, but not everything could be read.")
            }
            _ if self.object.stuck => styled(
                WARN,
                "No fault is seen. What it waits for is still on its way out.",
            ),
            _ => styled(GOOD, "Nothing blocks it."),
        }
    }
}

/// `told` has the findings that were shown already, such as a dead node's above its pods.
fn lines<'a>(object: &'a Explanation, told: &mut HashSet<[&'a str; 2]>) -> Vec<String> {
    let namespace = object.namespace.iter().map(|it| format!(" in {it}"));
    let node = object.node.iter().map(|it| format!(" on node {it}"));
    let title = styled(BOLD, format!("{}/{}", object.kind, object.name));
    let mut body = pod_lines(object);
    for finding in &object.findings {
        let cause = styled(BAD, &finding.cause);
        if !told.insert([&finding.detail, &finding.next_step]) {
            body.push(format!("{cause}, as above"));
            continue;
        }
        body.push(cause);
        body.extend(finding.lines().iter().map(|line| format!("  {line}")));
    }
    let mut below = Vec::from_iter(&object.blocked_by);
    below.sort_by_key(|it| it.all().iter().all(|it| it.findings.is_empty()));
    for child in below.iter().take(SHOWN) {
        let mut lines = lines(child, told).into_iter();
        body.extend(lines.next().map(|first| format!("└ {first}")));
        body.extend(lines.map(|line| format!("  {line}")));
    }
    if let Some(more @ 1..) = below.len().checked_sub(SHOWN) {
        body.push(styled(
            FAINT,
            format!("… and {more} more; -o json lists all"),
        ));
    }
    let head = format!(
        "{title}{}: {}",
        String::from_iter(namespace.chain(node)),
        object.state
    );
    [head]
        .into_iter()
        .chain(body.iter().map(|line| format!("  {line}")))
        .collect()
}

fn pod_lines(pod: &Explanation) -> Vec<String> {
    let field =
        |name: &str, value: &str| format!("{} {value}", styled(FAINT, format!("{name:13}")));
    let mut lines = Vec::from_iter(pod.stage.iter().map(|stage| field("Stage", stage)));
    if let Some(diagnosis) = &pod.diagnosis {
        let ago = format!("{} ago", age(Duration::from_secs(diagnosis.age_seconds)));
        let stale = if diagnosis.stale {
            styled(BAD, ", STALE")
        } else {
            String::new()
        };
        lines.push(field("Diagnosed", &(ago + &stale)));
    }
    if let Some(force_delete) = &pod.force_delete {
        let verdict = match force_delete.safe {
            true => styled(GOOD, "safe"),
            false => styled(BAD, "NOT SAFE"),
        };
        let name = if pod.force_deleted {
            "Replacing it"
        } else {
            "Force delete"
        };
        lines.push(field(name, &format!("{verdict}: {}", force_delete.reason)));
        lines.extend(
            force_delete
                .command
                .iter()
                .map(|command| field("", command)),
        );
    }
    lines
}
