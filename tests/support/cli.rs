//! The binary's commands and its HTTP endpoint.

use std::io::Write;
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::Value;

use super::wait::eventually;

#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `cri-janitor` with arguments that are split at spaces.
pub fn run(arguments: &str) -> Run {
    let done = Command::new("cri-janitor")
        .args(arguments.split(' '))
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).expect("the output is UTF-8");
    Run {
        code: done.status.code().expect("an exit code"),
        stdout: text(done.stdout),
        stderr: text(done.stderr),
    }
}

#[track_caller]
pub fn json(arguments: &str) -> Value {
    let run = run(&format!("{arguments} -o json"));
    serde_json::from_str(&run.stdout)
        .unwrap_or_else(|error| panic!("{arguments}: {error}: {run:?}"))
}

/// Every finding in a command's JSON, in order.
pub fn findings(report: &Value) -> Vec<&Value> {
    match report {
        Value::Object(fields) if fields.contains_key("cause") && fields.contains_key("detail") => {
            vec![report]
        }
        Value::Object(fields) => fields.values().flat_map(findings).collect(),
        Value::Array(items) => items.iter().flat_map(findings).collect(),
        _ => Vec::new(),
    }
}

/// Repeats a command until it reports that cause with `text` somewhere in the finding.
#[track_caller]
pub fn await_finding(arguments: &str, cause: &str, text: &str) -> Value {
    eventually(|| {
        let report = json(arguments);
        let is_it =
            |finding: &&Value| finding["cause"] == cause && finding.to_string().contains(text);
        let found = findings(&report).into_iter().find(is_it).cloned();
        found.ok_or_else(|| format!("`{arguments}` finds no {cause} with {text:?}: {report}"))
    })
}

/// The status code and the body, or 0 if there is no answer.
pub fn http_get(path: &str) -> (u16, String) {
    let get = || {
        let mut stream = TcpStream::connect("127.0.0.1:9464").ok()?;
        stream
            .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
            .ok()?;
        let reply = std::io::read_to_string(stream).ok()?;
        Some((
            reply.split(' ').nth(1)?.parse().ok()?,
            reply.split_once("\r\n\r\n")?.1.trim().into(),
        ))
    };
    get().unwrap_or_default()
}

/// The value of a series, given without the `cri_janitor_` prefix; 0 if there is none.
pub fn metric(series: &str) -> f64 {
    let prefix = format!("cri_janitor_{series} ");
    let (_, metrics) = http_get("/metrics");
    metrics
        .lines()
        .find_map(|line| line.strip_prefix(&prefix))
        .map_or(0.0, |value| value.parse().unwrap())
}
