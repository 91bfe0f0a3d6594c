//! Which nodes a label selector names. One watch has every node, so selectors are matched here and not by the server.

use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use kube::core::{Expression, Selector, SelectorExt};
use serde::{Deserialize, Serialize};

use super::node::NodeView;

/// Fargate and virtual nodes have no host to install on.
pub const HOSTLESS: [(&str, &str); 2] = [
    ("eks.amazonaws.com/compute-type", "fargate"),
    ("type", "virtual-kubelet"),
];

/// The Linux hosts that match a selector, as kubectl writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pool {
    text: String,
    selector: Selector,
}

impl Pool {
    pub fn contains(&self, node: &NodeView) -> bool {
        let has = |(key, value): (&str, &str)| node.labels.get(key).is_some_and(|it| it == value);
        has(("kubernetes.io/os", "linux"))
            && !HOSTLESS.into_iter().any(has)
            && self.selector.matches(&node.labels)
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl FromStr for Pool {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut is_in_a_set = false;
        let ends_a_term = |character| {
            is_in_a_set = character == '(' || is_in_a_set && character != ')';
            character == ',' && !is_in_a_set
        };
        let terms = text.split(ends_a_term).filter(|_| !text.trim().is_empty());
        let selector = terms.map(expression).collect::<Result<_>>();
        Ok(Self {
            selector: selector.with_context(|| format!("{text:?} is not a label selector"))?,
            text: text.into(),
        })
    }
}

impl TryFrom<String> for Pool {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Pool> for String {
    fn from(pool: Pool) -> Self {
        pool.text
    }
}

fn expression(term: &str) -> Result<Expression> {
    let term = term.trim();
    if let Some((head, set)) = term.strip_suffix(')').and_then(|it| it.split_once('(')) {
        let values = set.split(',').map(value).collect::<Result<BTreeSet<_>>>()?;
        return match head.trim().rsplit_once(' ') {
            Some((name, "in")) => Ok(Expression::In(key(name)?, values)),
            Some((name, "notin")) => Ok(Expression::NotIn(key(name)?, values)),
            _ => anyhow::bail!("a set needs `in` or `notin`"),
        };
    }
    Ok(if let Some((name, text)) = term.split_once("!=") {
        Expression::NotEqual(key(name)?, value(text)?)
    } else if let Some((name, text)) = term.split_once("==").or(term.split_once('=')) {
        Expression::Equal(key(name)?, value(text)?)
    } else if let Some(name) = term.strip_prefix('!') {
        Expression::DoesNotExist(key(name)?)
    } else {
        Expression::Exists(key(term)?)
    })
}

fn key(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty(), "a label's name is missing");
    value(text)
}

fn value(text: &str) -> Result<String> {
    let text = text.trim();
    let is_allowed = |each: char| each.is_ascii_alphanumeric() || "-_./".contains(each);
    ensure!(text.chars().all(is_allowed), "no label can hold {text:?}");
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_read_as_in_kubectl() {
        let labels = [("kubernetes.io/os", "linux"), ("pool", "a"), ("gpu", "")];
        let node = NodeView {
            labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
            ..NodeView::default()
        };
        let contains = |text: &str| text.parse::<Pool>().unwrap().contains(&node);
        for text in [
            "",
            " ",
            "pool=a",
            "pool == a,gpu",
            "gpu=",
            "zone!=b,!zone",
            "pool in (b, a),zone notin (c)",
        ] {
            assert!(contains(text), "{text}");
        }
        for text in [
            "pool=b",
            "pool=a,zone",
            "!gpu",
            "pool notin (a,b)",
            "zone in (a)",
        ] {
            assert!(!contains(text), "{text}");
        }
        for text in [
            "pool=a,",
            "=a",
            "pool in (a",
            "pool of (a)",
            "pool a",
            "pool=a=b",
        ] {
            assert!(text.parse::<Pool>().is_err(), "{text}");
        }
        assert!(!Pool::default().contains(&NodeView::default()));
        let mut fargate = node.clone();
        fargate
            .labels
            .insert("eks.amazonaws.com/compute-type".into(), "fargate".into());
        assert!(!Pool::default().contains(&fargate));
    }
}
