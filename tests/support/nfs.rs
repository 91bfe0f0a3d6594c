//! The kernel's NFS server, in a network namespace and with a name of its own, so that no two share a connection.
//! Its threads end only with the kernel, so it is for a guest alone.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Once;
use std::sync::atomic::{AtomicU8, Ordering};

use super::node::DISKS;
use super::shell::{Process, bash, output, sh};
use super::wait::until;

const SERVE: &str = r#"hostname "$NAME"
    mount -t tmpfs state /var/lib/nfs; mount -t tmpfs run /run; mount -t nfsd nfsd /proc/fs/nfsd
    mkdir /run/rpcbind /var/lib/nfs/v4recovery; touch /var/lib/nfs/etab
    rpcbind
    exportfs -io rw,fsid=0,no_root_squash,no_subtree_check,insecure "*:$EXPORT"
    rpc.mountd
    rpc.nfsd --grace-time 10 2
    touch "$EXPORT.ready"
    exec sleep infinity"#;

pub struct Server {
    name: String,
    pub address: String,
    /// It holds `volume/sub`.
    pub export: PathBuf,
}

impl Server {
    pub fn start() -> Self {
        static MODULES: Once = Once::new();
        static LAST: AtomicU8 = AtomicU8::new(0);
        MODULES.call_once(|| drop(sh("modprobe -a nfsd nfsv3 nfsv4; mkdir -p /var/lib/nfs")));
        let number = LAST.fetch_add(1, Ordering::Relaxed);
        let name = format!("nfs{number}");
        let address = format!("10.77.{number}.2");
        let export = PathBuf::from(DISKS).join(&name);
        sh(&format!(
            "mkdir -p {export:?}/volume/sub; ip netns add {name}
             printf '%s\\n' 'link add {name} up type veth peer name eth0 netns {name}' 'addr add 10.77.{number}.1/24 dev {name}' | ip -b -
             printf '%s\\n' 'link set lo up' 'link set eth0 up' 'addr add {address}/24 dev eth0' | ip -n {name} -b -"
        ));
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{name}")).args([
            "unshare",
            "-mu",
            "--propagation",
            "slave",
        ]);
        command
            .args(["sh", "-ec", SERVE])
            .env("NAME", &name)
            .env("EXPORT", &export)
            .stdin(Stdio::null());
        let process = Process::spawn(&mut command, "nfs");
        until("the NFS server is up", || {
            !process.is_alive() || export.with_extension("ready").exists()
        });
        assert!(
            process.is_alive(),
            "the NFS server did not start: {}",
            super::node::log("nfs")
        );
        Self {
            name,
            address,
            export,
        }
    }

    pub fn go_away(&self) {
        sh(&format!("ip -n {} addr flush dev eth0", self.name));
    }

    /// As a script.
    pub fn return_script(&self) -> String {
        format!(
            "ip -n {} addr replace {}/24 dev eth0",
            self.name, self.address
        )
    }
}

/// What a failed scenario leaves mounted would otherwise keep the node from going down.
impl Drop for Server {
    fn drop(&mut self) {
        let _ = output(&mut bash(&self.return_script()));
    }
}
