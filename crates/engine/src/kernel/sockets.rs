//! The other end of a socket, and whether it reads: Unix sockets from `sock_diag`, and TCP from `/proc`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::{fs, io};

use nix::libc;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

use super::process;
use planner::model::NodePath;

/// What a socket is connected to.
#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub address: NodePath,
    /// Of the peer's socket, or of the listener that has yet to accept. None if it is not in this network namespace.
    pub inode: Option<u64>,
    /// For a Unix socket, it has not read all that was sent. For TCP, its window is closed.
    pub is_behind: bool,
}

/// By the inode of the socket at this end.
pub type Peers = HashMap<u64, Peer>;

// From linux/sock_diag.h and linux/unix_diag.h.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SHOW_NAME_PEER_ICONS_RQLEN: u32 = 0x01 | 0x04 | 0x08 | 0x10;
const NAME: u16 = 0;
const PEER: u16 = 2;
const PENDING_CLIENTS: u16 = 3;
const QUEUE_LENGTHS: u16 = 4;
const HEADER: usize = 16;
const UNIX_DIAG_MSG: usize = 16;

#[derive(Default)]
struct UnixSocket {
    is_a_stream: bool,
    name: Option<NodePath>,
    peer: u64,
    pending_clients: Vec<u64>,
    unread: u32,
}

/// Those in this network namespace whose peer has a name, which makes that one the server.
pub fn unix_clients() -> io::Result<Peers> {
    let sockets = unix_sockets()?;
    let mut peers = Peers::new();
    for (inode, socket) in &sockets {
        let server = |inode, of: &UnixSocket, is_behind| {
            Some(Peer {
                address: of.name.clone()?,
                inode: Some(inode),
                is_behind,
            })
        };
        for client in &socket.pending_clients {
            peers.extend(server(*inode, socket, true).map(|peer| (*client, peer)));
        }
        // Nobody waits for an answer from a log's datagram socket.
        let connected = sockets.get(&socket.peer).filter(|_| socket.is_a_stream);
        let peer = connected.and_then(|peer| server(socket.peer, peer, peer.unread > 0));
        peers.extend(peer.map(|peer| (*inode, peer)));
    }
    Ok(peers)
}

fn unix_sockets() -> io::Result<HashMap<u64, UnixSocket>> {
    let netlink = socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkSockDiag,
    )?;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let every_state = u32::MAX;
    let request: [&[u8]; 9] = [
        &40_u32.to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &[libc::AF_UNIX as u8, 0, 0, 0],
        &every_state.to_ne_bytes(),
        &[0; 4],
        &SHOW_NAME_PEER_ICONS_RQLEN.to_ne_bytes(),
        &[0; 8],
    ];
    send(netlink.as_raw_fd(), &request.concat(), MsgFlags::empty())?;
    let mut sockets = HashMap::new();
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = recv(netlink.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        for message in records(&buffer[..length], |it| Some(u32_at(it, 0)? as usize)) {
            match u16_at(message, 4) {
                Some(SOCK_DIAG_BY_FAMILY) => sockets.extend(unix_socket(message)),
                Some(kind) if i32::from(kind) == libc::NLMSG_DONE => return Ok(sockets),
                _ => return Err(io::ErrorKind::Unsupported.into()),
            }
        }
    }
}

fn unix_socket(message: &[u8]) -> Option<(u64, UnixSocket)> {
    let mut socket = UnixSocket {
        is_a_stream: i32::from(*message.get(HEADER + 1)?) != libc::SOCK_DGRAM,
        ..UnixSocket::default()
    };
    let attributes = message.get(HEADER + UNIX_DIAG_MSG..)?;
    for attribute in records(attributes, |it| Some(u16_at(it, 0)?.into())) {
        let value = attribute.get(4..)?;
        match u16_at(attribute, 2)? {
            NAME => {
                let mut name = value.strip_suffix(b"\0").unwrap_or(value).to_vec();
                name.iter_mut()
                    .filter(|it| **it == 0)
                    .for_each(|it| *it = b'@');
                socket.name = Some(OsStr::from_bytes(&name).into());
            }
            PEER => socket.peer = u32_at(value, 0)?.into(),
            PENDING_CLIENTS => {
                let inodes = value.chunks(4).filter_map(|inode| u32_at(inode, 0));
                socket.pending_clients = inodes.map(u64::from).collect();
            }
            QUEUE_LENGTHS => socket.unread = u32_at(value, 0)?,
            _ => {}
        }
    }
    Some((u32_at(message, HEADER + 4)?.into(), socket))
}

/// Netlink's messages and their attributes each begin with their length, and are aligned to four bytes.
fn records(mut bytes: &[u8], length: fn(&[u8]) -> Option<usize>) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = bytes.get(..length(bytes).filter(|length| *length >= 4)?)?;
        bytes = bytes
            .get(record.len().next_multiple_of(4)..)
            .unwrap_or_default();
        Some(record)
    })
}

fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

struct TcpSocket {
    local: SocketAddr,
    remote: SocketAddr,
    listens: bool,
    probes_a_closed_window: bool,
    /// Zero until it is accepted.
    inode: u64,
}

/// Those in the network namespace of this process.
pub fn tcp_connections(pid: i32) -> io::Result<Peers> {
    let mut sockets = Vec::new();
    for file in ["net/tcp", "net/tcp6"] {
        let table = process::read(pid, file, |path| fs::read_to_string(path))?;
        sockets.extend(table.unwrap_or_default().lines().filter_map(tcp_socket));
    }
    sockets.retain(|socket| socket.inode != 0);
    let (listeners, connected): (Vec<_>, Vec<_>) = sockets.iter().partition(|it| it.listens);
    let by_ends: HashMap<_, _> = (connected.iter())
        .map(|socket| ((socket.local, socket.remote), socket.inode))
        .collect();
    let peer = |socket: &&TcpSocket| {
        let TcpSocket { local, remote, .. } = **socket;
        let is_on_this_node = remote.ip() == local.ip() || remote.ip().is_loopback();
        let listener = || {
            let mut all = listeners.iter().filter(|_| is_on_this_node);
            Some(all.find(|it| it.local.port() == remote.port())?.inode)
        };
        let peer = Peer {
            address: remote.to_string().into(),
            inode: by_ends.get(&(remote, local)).copied().or_else(listener),
            is_behind: socket.probes_a_closed_window,
        };
        (socket.inode, peer)
    };
    Ok(connected.iter().map(peer).collect())
}

fn tcp_socket(line: &str) -> Option<TcpSocket> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, remote, state, _, timer, _, _, _, inode, ..] = fields[..] else {
        return None;
    };
    Some(TcpSocket {
        local: address(local)?,
        remote: address(remote)?,
        listens: state == "0A",
        probes_a_closed_window: timer.starts_with("04:"),
        inode: inode.parse().ok()?,
    })
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| {
        Some(
            u32::from_str_radix(words.get(at..at + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        )
    };
    let words: Vec<_> = (0..words.len())
        .step_by(8)
        .map(word)
        .collect::<Option<_>>()?;
    let ip = match words[..] {
        [v4] => IpAddr::from(v4),
        _ => IpAddr::from(<[u8; 16]>::try_from(words.concat()).ok()?),
    };
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    fn inode(socket: impl AsFd) -> u64 {
        nix::sys::stat::fstat(socket).unwrap().st_ino
    }

    #[test]
    fn a_unix_server_is_behind_until_it_has_accepted_and_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let mut client = UnixStream::connect(&path).unwrap();
        client.write_all(b"?").unwrap();
        let seen = || unix_clients().unwrap().remove(&inode(&client));
        let peer = |inode, is_behind| Peer {
            address: (&path).into(),
            inode: Some(inode),
            is_behind,
        };
        assert_eq!(seen(), Some(peer(inode(&listener), true)));
        let (mut server, _) = listener.accept().unwrap();
        assert_eq!(seen(), Some(peer(inode(&server), true)));
        server.read_exact(&mut [0]).unwrap();
        assert_eq!(seen(), Some(peer(inode(&server), false)));
    }

    #[test]
    fn a_tcp_peer_is_its_listener_until_it_is_accepted() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let client = TcpStream::connect(address).unwrap();
        let seen = || {
            let all = tcp_connections(std::process::id().cast_signed());
            all.unwrap().remove(&inode(&client)).unwrap()
        };
        assert_eq!(seen().address, address.to_string().into());
        assert_eq!(seen().inode, Some(inode(&listener)));
        let (server, _) = listener.accept().unwrap();
        assert_eq!(seen().inode, Some(inode(&server)));
    }
}
