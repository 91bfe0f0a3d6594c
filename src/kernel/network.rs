//! The addresses in a network namespace.

use std::net::IpAddr;
use std::os::fd::AsFd;

use nix::sched::{CloneFlags, setns};

pub fn own_addresses() -> Vec<IpAddr> {
    let addresses = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    addresses
        .filter_map(|address| {
            let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
            v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
        })
        .collect()
}

/// Asked on a thread of its own, which ends there.
pub fn addresses_in(namespace: impl AsFd + Send) -> Option<Vec<IpAddr>> {
    let ask = || setns(namespace, CloneFlags::CLONE_NEWNET).ok().map(|()| own_addresses());
    std::thread::scope(|scope| scope.spawn(ask).join()).ok()?
}
