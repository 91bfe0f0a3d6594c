//! The addresses in a Docker sandbox's network namespace, read from procfs without entering it.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

/// `None` unless a process is found in the sandbox's own cgroup.
pub fn of_sandbox(procfs: &Path, id: &str) -> Option<Vec<IpAddr>> {
    let is_pid = |entry: &fs::DirEntry| {
        entry
            .file_name()
            .as_encoded_bytes()
            .iter()
            .all(u8::is_ascii_digit)
    };
    fs::read_dir(procfs)
        .ok()?
        .flatten()
        .filter(is_pid)
        .find_map(|entry| {
            let read = |name| fs::read_to_string(entry.path().join(name));
            let belongs = || read("cgroup").is_ok_and(|cgroups| names(&cgroups, id));
            if !belongs() {
                return None;
            }
            let inet6 = match read("net/if_inet6") {
                // A kernel without IPv6.
                Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
                inet6 => inet6.ok()?,
            };
            let routes = read("net/fib_trie").ok()?;
            // Once more, in case the PID has passed to another process.
            belongs().then(|| local_ipv4(&routes).chain(ipv6(&inet6)).collect())
        })
}

/// Docker names a container's cgroup by its ID, or as a scope under the systemd driver.
fn names(cgroups: &str, id: &str) -> bool {
    let scope = format!("docker-{id}.scope");
    cgroups
        .lines()
        .filter_map(|line| line.rsplit_once('/'))
        .any(|(_, leaf)| leaf == id || leaf == scope)
}

/// Each address is a line `|-- 10.0.0.2`, followed by a line for each of its routes.
fn local_ipv4(routes: &str) -> impl Iterator<Item = IpAddr> {
    routes.split("|--").filter_map(|leaf| {
        let mut lines = leaf.lines().map(str::trim);
        let address = lines.next()?.parse().ok()?;
        lines
            .take_while(|line| line.starts_with('/'))
            .any(|route| route == "/32 host LOCAL")
            .then_some(address)
    })
}

fn ipv6(inet6: &str) -> impl Iterator<Item = IpAddr> {
    let address = |line: &str| u128::from_str_radix(line.split_whitespace().next()?, 16).ok();
    inet6
        .lines()
        .filter_map(address)
        .map(|bits| Ipv6Addr::from_bits(bits).into())
}
