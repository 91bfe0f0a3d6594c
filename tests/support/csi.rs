//! A small CSI node plugin that publishes folders of /var/lib/disks.
//!
//! Like most drivers, it unpublishes with one plain umount and never forces one.

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::{env, fs};

use prost::Message;
use serde_json::json;
use tonic::Status;

use super::node::{DISKS, is_mounted};
use super::shell::{Process, output};
use super::wait::until;
use super::{TOKIO, api, grpc};

pub const NAME: &str = "disks.csi.test";
pub const ROLE: &str = "--csi-driver";
const PENDING: &str = "an operation on this volume is pending";
const SOCKET: &str = "/var/lib/kubelet/plugins_registry/disks.sock";

/// What a volume is made of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backing {
    /// A bind mount of its folder.
    Bind,
    /// Its folder, served by bindfs, whose PID is in NAME.pid.
    Fuse,
    /// An ext4 loop device, staged. NAME.unstaged appears once it is unstaged.
    Block,
    /// A bind mount that the driver claims to unpublish, but leaves.
    Lying,
    /// The same with a FUSE mount.
    LyingFuse,
    /// A FUSE mount with a cache. Its unpublish waits while NAME.uploading exists, and then makes NAME/uploaded if the
    /// mount has lasted.
    Caching,
    /// The same, but the driver answers Aborted instead of waiting.
    CachingAborts,
    /// A bind mount whose unpublish begins with a stat, and gives up if that fails.
    Wary,
    /// An NFS mount for each pod, made with the arguments in NAME.nfs.
    Nfs,
    /// One such mount for the node, staged, and bound for each pod.
    StagedNfs,
}

static DRIVER: Mutex<Option<Process>> = Mutex::new(None);

fn is_registered() -> bool {
    api::get("/apis/storage.k8s.io/v1/csinodes/node")
        .is_some_and(|node| node["spec"].to_string().contains(NAME))
}

pub fn start() {
    let mut driver = DRIVER.lock().unwrap();
    if driver.is_none() {
        let drivers = "/apis/storage.k8s.io/v1/csidrivers";
        if api::get(&format!("{drivers}/{NAME}")).is_none() {
            api::create(
                drivers,
                &json!({"metadata": {"name": NAME}, "spec": {"attachRequired": false}}),
            );
        }
        // Like a real driver's container: a mount namespace of its own, with Bidirectional propagation.
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "--propagation", "unchanged"])
            .arg(env::current_exe().unwrap())
            .arg(ROLE);
        *driver = Some(Process::spawn(command.stdin(Stdio::null()), "csi"));
    }
    drop(driver);
    until("the CSI driver is registered", is_registered);
}

pub fn uninstall() {
    DRIVER
        .lock()
        .unwrap()
        .take()
        .expect("a running driver")
        .kill();
    fs::remove_file(SOCKET).unwrap();
    until("the CSI driver is unregistered", || !is_registered());
}

pub fn serve() -> ExitCode {
    super::node::assert_inside();
    TOKIO.block_on(grpc::serve_plugin(SOCKET, |method, message| {
        answer(method, message).map_err(|text| {
            if text == PENDING {
                Status::aborted(text)
            } else {
                Status::internal(text)
            }
        })
    }));
    ExitCode::SUCCESS
}

/// NodeStageVolume and NodePublishVolume. The former's fourth field is no string.
#[derive(Message)]
struct Mount {
    #[prost(string, tag = "1")]
    handle: String,
    #[prost(string, tag = "3")]
    staging: String,
    #[prost(bytes, tag = "4")]
    target: Vec<u8>,
}

/// NodeUnstageVolume and NodeUnpublishVolume.
#[derive(Message)]
struct Unmount {
    #[prost(string, tag = "1")]
    handle: String,
    #[prost(string, tag = "2")]
    path: String,
}

#[derive(Message)]
struct PluginInfo {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, repeated, tag = "4")]
    versions: Vec<String>,
}

pub fn plugin_info(kind: &str, name: &str, version: &str) -> Vec<u8> {
    PluginInfo {
        kind: kind.into(),
        name: name.into(),
        versions: vec![version.into()],
    }
    .encode_to_vec()
}

fn answer(method: &str, request: &[u8]) -> Result<Vec<u8>, String> {
    match method {
        "GetInfo" => return Ok(plugin_info("CSIPlugin", NAME, "1.0.0")),
        "NodeGetInfo" => return Ok(String::from("node").encode_to_vec()),
        // capabilities { rpc { type: STAGE_UNSTAGE_VOLUME } }
        "NodeGetCapabilities" => return Ok(vec![0x0a, 4, 0x0a, 2, 0x08, 1]),
        "NodeStageVolume" => stage(&Mount::decode(request).unwrap()),
        "NodePublishVolume" => publish(&Mount::decode(request).unwrap()),
        "NodeUnpublishVolume" => unpublish(&Unmount::decode(request).unwrap()),
        "NodeUnstageVolume" => unstage(&Unmount::decode(request).unwrap()),
        _ => Ok(()),
    }
    .map(|()| Vec::new())
}

pub fn handle(backing: Backing, name: &str) -> String {
    format!("{backing:?}:{name}")
}

/// The volume's backing and its folder.
fn parse(handle: &str) -> (Backing, String) {
    use Backing::*;
    let (kind, name) = handle.split_once(':').unwrap();
    let mut backings = [
        Bind,
        Fuse,
        Block,
        Lying,
        LyingFuse,
        Caching,
        CachingAborts,
        Wary,
        Nfs,
        StagedNfs,
    ]
    .into_iter();
    (
        backings
            .find(|backing| format!("{backing:?}") == kind)
            .unwrap(),
        format!("{DISKS}/{name}"),
    )
}

fn run(program: &str, arguments: &[&str]) -> Result<(), String> {
    output(Command::new(program).args(arguments)).map(drop)
}

fn unmount(path: &str) -> Result<(), String> {
    if is_mounted(Path::new(path)) {
        run("umount", &[path])
    } else {
        Ok(())
    }
}

fn mount_nfs(disk: &str, target: &str) -> Result<(), String> {
    let arguments = fs::read_to_string(format!("{disk}.nfs")).map_err(|error| error.to_string())?;
    run(
        "mount",
        &arguments.split(' ').chain([target]).collect::<Vec<_>>(),
    )
}

fn stage(request: &Mount) -> Result<(), String> {
    match parse(&request.handle) {
        (Backing::Block, disk) if !is_mounted(Path::new(&request.staging)) => run(
            "mount",
            &["-o", "loop", &format!("{disk}.img"), &request.staging],
        ),
        (Backing::StagedNfs, disk) if !is_mounted(Path::new(&request.staging)) => {
            mount_nfs(&disk, &request.staging)
        }
        _ => Ok(()),
    }
}

fn publish(request: &Mount) -> Result<(), String> {
    let target = str::from_utf8(&request.target).unwrap();
    if is_mounted(Path::new(target)) {
        return Ok(());
    }
    run("mkdir", &["-p", target])?;
    match parse(&request.handle) {
        (Backing::Fuse | Backing::LyingFuse | Backing::Caching | Backing::CachingAborts, disk) => {
            let daemon = serve_fuse(Path::new(&disk), Path::new(target));
            fs::write(format!("{disk}.pid"), daemon.to_string()).map_err(|error| error.to_string())
        }
        (Backing::Nfs, disk) => mount_nfs(&disk, target),
        (Backing::Block | Backing::StagedNfs, _) => {
            run("mount", &["--bind", &request.staging, target])
        }
        (Backing::Bind | Backing::Lying | Backing::Wary, disk) => {
            run("mount", &["--bind", &disk, target])
        }
    }
}

fn unpublish(request: &Unmount) -> Result<(), String> {
    let (backing, disk) = parse(&request.handle);
    let is_uploading = || Path::new(&format!("{disk}.uploading")).exists();
    match backing {
        Backing::Lying | Backing::LyingFuse => return Ok(()),
        // The library that such drivers use begins with a stat, and goes on whatever its answer.
        Backing::Nfs | Backing::StagedNfs => drop(fs::metadata(&request.path)),
        Backing::Wary => _ = fs::exists(&request.path).map_err(|error| format!("stat: {error}"))?,
        Backing::CachingAborts if is_uploading() => return Err(PENDING.into()),
        Backing::Caching | Backing::CachingAborts => {
            until("the upload ends", || !is_uploading());
            if is_mounted(Path::new(&request.path)) {
                fs::write(format!("{disk}/uploaded"), "").map_err(|error| error.to_string())?;
            }
        }
        _ => {}
    }
    unmount(&request.path)?;
    match fs::remove_dir(&request.path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(format!("{}: {error}", request.path))
        }
        _ => Ok(()),
    }
}

fn unstage(request: &Unmount) -> Result<(), String> {
    unmount(&request.path)?;
    fs::write(format!("{}.unstaged", parse(&request.handle).1), "")
        .map_err(|error| error.to_string())
}

/// Mounts a folder through FUSE with no caching, so that every stat blocks once the daemon is suspended.
pub fn serve_fuse(source: &Path, target: &Path) -> Process {
    let mut bindfs = Command::new("bindfs");
    bindfs
        .args(["-f", "-o", "attr_timeout=0,entry_timeout=0"])
        .args([source, target])
        .stdin(Stdio::null());
    let daemon = Process::spawn(&mut bindfs, "bindfs");
    until("bindfs has mounted", || is_mounted(target));
    daemon
}
