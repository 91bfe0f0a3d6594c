//! `status` for a terminal: one line for each cause, or with `wide` for each pod.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Report;
use crate::explanation::{Explanation, Finding};
use crate::terminal::{BAD, BOLD, FAINT, GOOD, WARN, age, count, styled, table, unknown_text};

/// Of each list. The JSON has them all.
const SHOWN: usize = 10;

impl Report {
    pub fn text(&self) -> String {
        let row = |group: &Vec<&Explanation>| {
            let oldest = group[0];
            let nodes: BTreeSet<_> = group.iter().filter_map(|pod| pod.node.as_ref()).collect();
            let subject = oldest.findings.first().and_then(|it| it.subject.as_deref());
            vec![
                cause(oldest),
                subject.unwrap_or("-").into(),
                group.len().to_string(),
                nodes.len().to_string(),
                oldest.overdue(),
                oldest.full_name(),
            ]
        };
        let head = ["CAUSE", "SUBJECT", "PODS", "NODES", "OVERDUE", "OLDEST"];
        self.around(table(
            "",
            &head,
            &Vec::from_iter(self.groups().iter().map(row)),
        ))
    }

    pub fn wide_text(&self) -> String {
        let row = |pod: &Explanation| {
            let diagnosed = pod
                .diagnosis
                .as_ref()
                .map(|it| age(Duration::from_secs(it.age_seconds)));
            let is_safe = pod.force_delete.as_ref().is_some_and(|it| it.safe);
            vec![
                pod.node.as_deref().unwrap_or("-").into(),
                pod.full_name(),
                pod.overdue(),
                cause(pod),
                pod.stage.as_deref().unwrap_or("-").into(),
                diagnosed.as_deref().unwrap_or("-").into(),
                if is_safe { "safe" } else { "not safe" }.into(),
            ]
        };
        let head = [
            "NODE",
            "POD",
            "OVERDUE",
            "CAUSE",
            "STAGE",
            "DIAGNOSED",
            "FORCE DELETE",
        ];
        self.around(table("", &head, &Vec::from_iter(self.pods.iter().map(row))))
    }

    fn around(&self, table: String) -> String {
        let groups = self.groups();
        let oldest = groups
            .iter()
            .filter_map(|group| Some((group[0].full_name(), group[0].findings.first()?)));
        let oldest = Vec::from_iter(oldest);
        let is_told =
            |finding: &Finding| oldest.iter().any(|(_, told)| told.detail == finding.detail);
        let nodes = self
            .nodes
            .iter()
            .filter_map(|node| Some((format!("node/{}", node.name), node.finding.as_ref()?)));
        let objects = self
            .objects
            .iter()
            .filter_map(|it| Some((format!("{}/{}", it.kind, it.name), it.findings.first()?)));
        let parts = [
            (!self.pods.is_empty()).then_some(table),
            listed(oldest.clone()),
            listed(nodes.filter(|(_, finding)| !is_told(finding)).collect()),
            listed(objects.collect()),
            unknown_text(&self.unknown),
            Some(self.summary()),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join("\n\n")
    }

    fn summary(&self) -> String {
        let are = |number| if number == 1 { "is" } else { "are" };
        let of_kind = |kind| self.objects.iter().filter(|it| it.kind == kind).count();
        let not_ready = self.nodes.iter().filter(|node| !node.ready).count();
        let counts = [
            (self.pods.len(), "pod", "stuck"),
            (of_kind("namespace"), "namespace", "stuck"),
            (of_kind("pvc"), "claim", "stuck"),
            (of_kind("pv"), "volume", "stuck"),
            (not_ready, "node", "not Ready"),
        ];
        let counts = counts.into_iter().filter(|(number, ..)| *number > 0);
        let mut sentences = Vec::from_iter(counts.map(|(number, noun, state)| {
            styled(
                BAD,
                format!("{} {} {state}.", count(number, noun), are(number)),
            )
        }));
        if self.is_all_well() {
            sentences.push(styled(GOOD, "No pod is stuck."));
        } else if sentences.is_empty() {
            sentences.push(styled(
                WARN,
                "No stuck pod is seen, but not everything is known.",
            ));
        }
        let reporting = self
            .nodes
            .iter()
            .filter(|node| node.condition.is_some())
            .count();
        if !self.nodes.is_empty() {
            sentences.push(format!(
                "cri-janitor reports from {reporting} of {}.",
                count(self.nodes.len(), "node")
            ));
        }
        if reporting < self.nodes.len() {
            sentences.push("Without it, a force-deleted pod does not show.".into());
        }
        sentences.join(" ")
    }
}

fn cause(pod: &Explanation) -> String {
    let marks = [
        (pod.force_deleted, " (force-deleted)"),
        (pod.is_stale(), " (stale)"),
    ];
    let marks = marks
        .into_iter()
        .filter_map(|(applies, mark)| applies.then_some(mark));
    format!(
        "{}{}",
        pod.cause.as_deref().unwrap_or("-"),
        String::from_iter(marks)
    )
}

fn listed(findings: Vec<(String, &Finding)>) -> Option<String> {
    let mut lines = Vec::new();
    for (name, finding) in findings.iter().take(SHOWN) {
        lines.push(styled(BOLD, name));
        lines.extend(finding.lines().iter().map(|line| format!("  {line}")));
    }
    if let Some(more @ 1..) = findings.len().checked_sub(SHOWN) {
        lines.push(styled(
            FAINT,
            format!("… and {more} more; -o json lists all"),
        ));
    }
    (!lines.is_empty()).then(|| lines.join("\n"))
}
