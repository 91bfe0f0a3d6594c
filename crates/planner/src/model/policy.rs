//! What the operator allows: the mode, the switch for each kind of repair, and the limits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[derive(clap::ValueEnum, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// Relay unchanged, and report what would be done
    Observe,
    /// Make the repairs that lose nothing
    #[default]
    Repair,
    /// Also kill a hung shim and abort a hung mount
    Force,
}

/// In any letter case.
impl TryFrom<String> for Mode {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let ignore_case = true;
        clap::ValueEnum::from_str(&text, ignore_case)
            .map_err(|_| format!("{text:?} is no mode: write \"observe\", \"repair\" or \"force\""))
    }
}

/// A kind of repair, with its own switch in the config file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[derive(strum::Display, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Repair {
    Park,
    Unmount,
    Quarantine,
    Flags,
    Folders,
    Metadata,
    Rootfs,
    Shm,
    Thaw,
    Netns,
    CniCache,
    Leases,
    Shims,
    LeakedMounts,
    Containers,
    Kill,
    Abort,
}

pub type Labels = BTreeMap<String, String>;

/// Picks the pods that are in the namespace, if it names one, and have all of the labels.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PodSelector {
    pub namespace: Option<String>,
    pub labels: Labels,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodRules {
    /// These pods are left alone, as if they had opted out.
    pub skip: BTreeSet<PodSelector>,
    /// These get `force` repairs in `repair` mode.
    pub force: BTreeSet<PodSelector>,
    /// Only the `skip` rules count, and no pod can opt out by itself.
    pub ignores_annotation: bool,
}

impl PodRules {
    /// `labels` is None for a pod that nothing remembers, which could be any.
    pub fn skips(&self, namespace: &str, labels: Option<&Labels>) -> bool {
        self.skip
            .iter()
            .any(|rule| labels.is_none_or(|labels| rule.matches(namespace, labels)))
    }

    pub fn forces(&self, namespace: &str, labels: Option<&Labels>) -> bool {
        self.force
            .iter()
            .any(|rule| labels.is_some_and(|labels| rule.matches(namespace, labels)))
    }
}

impl PodSelector {
    fn matches(&self, namespace: &str, labels: &Labels) -> bool {
        self.namespace
            .as_ref()
            .is_none_or(|wanted| wanted.eq_ignore_ascii_case(namespace))
            && self
                .labels
                .iter()
                .all(|(key, value)| labels.get(key) == Some(value))
    }
}

/// Who carries a plan out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Actor {
    /// The proxy or the agent.
    Daemon,
    /// A command, which makes the repairs only if it was told to, and then ends.
    Operator,
}

/// The settings that can change while the proxy runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub mode: Mode,
    /// How long a CSI driver or a hung process gets before the janitor steps in.
    pub patience: Duration,
    pub disabled: BTreeSet<Repair>,
    pub rules: PodRules,
    pub max_repairs_per_minute: u32,
    /// Volumes are parked in `observe` mode too, since a file that was deleted cannot be made up for later.
    pub parks_while_observing: bool,
    pub actor: Actor,
}

impl Policy {
    /// No rule raises `observe`.
    pub fn mode_for(&self, pod: &super::Pod) -> Mode {
        if pod.may_force && self.mode == Mode::Repair {
            Mode::Force
        } else {
            self.mode
        }
    }

    pub fn parks(&self) -> bool {
        (self.mode != Mode::Observe || self.parks_while_observing)
            && !self.disabled.contains(&Repair::Park)
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            patience: Duration::from_secs(30),
            disabled: BTreeSet::new(),
            rules: PodRules::default(),
            max_repairs_per_minute: 600,
            parks_while_observing: false,
            actor: Actor::Daemon,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_needs_all_of_its_parts_and_an_unknown_pod_gets_the_careful_answer() {
        let labels =
            |value: &str| Labels::from([("app".into(), value.into()), ("tier".into(), "x".into())]);
        let rule = PodSelector {
            namespace: Some("db".into()),
            labels: [("app".into(), "a".into())].into(),
        };
        let rules = PodRules {
            skip: [rule.clone()].into(),
            force: [rule].into(),
            ..PodRules::default()
        };
        let answers = |namespace, labels| {
            (
                rules.skips(namespace, labels),
                rules.forces(namespace, labels),
            )
        };
        let a = labels("a");
        let b = labels("b");
        assert_eq!(answers("db", Some(&a)), (true, true));
        assert_eq!(
            [answers("web", Some(&a)), answers("db", Some(&b))],
            [(false, false); 2]
        );
        assert_eq!(answers("", None), (true, false));
        assert!(!PodRules::default().skips("", None));
    }
}
