//! The addresses in a network namespace, and how host names are resolved.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;

use nix::sched::{CloneFlags, setns};

pub fn own_addresses() -> Vec<IpAddr> {
    addresses().unwrap_or_default()
}

fn addresses() -> io::Result<Vec<IpAddr>> {
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    Ok(nix::ifaddrs::getifaddrs()?
        .filter_map(|interface| ip(interface.address?))
        .collect())
}

/// Asked on a thread of its own, which ends there.
pub fn addresses_in(namespace: impl AsFd + Send) -> io::Result<Vec<IpAddr>> {
    let ask = || {
        setns(namespace, CloneFlags::CLONE_NEWNET)
            .map_err(Into::into)
            .and_then(|()| addresses())
    };
    std::thread::scope(|scope| scope.spawn(ask).join())
        .map_err(|_| io::Error::other("a thread panicked"))?
}

/// The ID in a lease file of the host-local plugin. A crash leaves the file empty, or full of zeros.
pub fn lease_owner(lease: &[u8]) -> &[u8] {
    lease
        .split(|byte| byte.is_ascii_whitespace() || *byte == 0)
        .find(|word| !word.is_empty())
        .unwrap_or_default()
}

/// A static glibc would load the NSS modules that the node names, and crash on those of another version.
#[allow(unsafe_code)]
pub fn resolve_without_modules() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both strings end in a NUL and live for ever.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
