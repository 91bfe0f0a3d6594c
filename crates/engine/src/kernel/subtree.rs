//! Reads the mounts below a few folders without the rest of the table, on Linux 6.8 and later.
//!
//! `listmount` lists what lies below the caller's root, so a thread makes the folder its root. The kernel follows each
//! mount to where it is now: one that a rename has brought in is found, and so is one that another covers.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;

use linux_raw_sys::general as linux;
use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{AtFlags, StatxFlags, statx};

use super::{Dir, if_present};
use planner::model::{Device, Mount, MountTable, NodePath, printable};

/// Past either, the whole table is the better source.
const MOST_MOUNTS: usize = 1024;
const MOST_TEXT: usize = 8 << 10;

/// The mounts below `folders`, and those that they hang from. No pod may control a folder's parent. After any error the
/// caller must read the whole table, which is also what an older kernel needs.
pub fn below(folders: &[&NodePath]) -> io::Result<MountTable> {
    // By their unique IDs, which grow with time.
    let mut mounts = BTreeMap::new();
    for folder in folders {
        let opened = Dir::trusted_parent_of(folder).and_then(|(parent, name)| parent.open(name));
        let Some(dir) = if_present(opened)? else {
            continue;
        };
        for id in list(&dir)? {
            mounts.extend(if_present(describe(id))?.map(|(mount, _)| (id, mount)));
        }
        let mut id = ground(&dir)?;
        loop {
            let (mount, parent) = describe(id)?;
            let is_top = mount.point.bytes() == b"/" || parent == id;
            mounts.insert(id, mount);
            if is_top {
                break;
            }
            id = parent;
        }
    }
    Ok(Vec::from_iter(mounts.into_values()).into())
}

/// The mount that the folder lies in.
fn ground(dir: &Dir) -> io::Result<u64> {
    let unique_id = StatxFlags::from_bits_retain(linux::STATX_MNT_ID_UNIQUE);
    let found = statx(
        dir,
        "",
        AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
        unique_id,
    )?;
    if found.stx_mask & unique_id.bits() == 0 {
        Err(io::ErrorKind::Unsupported.into())
    } else {
        Ok(found.stx_mnt_id)
    }
}

fn list(dir: &Dir) -> io::Result<Vec<u64>> {
    let list = || {
        unshare(CloneFlags::CLONE_FS)?;
        nix::unistd::fchdir(dir)?;
        nix::unistd::chroot(".")?;
        let request = request(i64::from(linux::LSMT_ROOT).cast_unsigned(), 0);
        let mut ids = vec![0_u64; MOST_MOUNTS];
        // SAFETY: the kernel reads the request, and writes at most that many IDs. Both live through the call.
        let count = unsafe {
            libc::syscall(
                linux::__NR_listmount.into(),
                &request,
                ids.as_mut_ptr(),
                ids.len(),
                0,
            )
        };
        ids.truncate(Errno::result(count)? as usize);
        if ids.len() == MOST_MOUNTS {
            Err(Errno::EOVERFLOW)
        } else {
            Ok(ids)
        }
    };
    let listed = std::thread::scope(|scope| {
        std::thread::Builder::new()
            .spawn_scoped(scope, list)
            .map(|it| it.join())
    })?;
    Ok(listed.map_err(|_| io::Error::other("a thread panicked"))??)
}

/// With the unique ID of its parent.
fn describe(id: u64) -> io::Result<(Mount, u64)> {
    #[repr(C)]
    struct Reply(linux::statmount, [u8; MOST_TEXT]);
    const NEEDED: u32 = linux::STATMOUNT_SB_BASIC
        | linux::STATMOUNT_MNT_BASIC
        | linux::STATMOUNT_MNT_ROOT
        | linux::STATMOUNT_MNT_POINT
        | linux::STATMOUNT_FS_TYPE;

    let request = request(id, (NEEDED | linux::STATMOUNT_FS_SUBTYPE).into());
    // SAFETY: it is plain numbers.
    let mut reply: Reply = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel reads the request, and writes at most the reply's size. Both live through the call.
    Errno::result(unsafe {
        libc::syscall(
            linux::__NR_statmount.into(),
            &request,
            &mut reply,
            size_of::<Reply>(),
            0,
        )
    })?;
    let Reply(found, texts) = &reply;
    let text = |at: u32| {
        let text = texts
            .get(at as usize..)
            .and_then(|rest| CStr::from_bytes_until_nul(rest).ok());
        text.filter(|text| !text.is_empty() && found.mask as u32 & NEEDED == NEEDED)
            .map(CStr::to_bytes)
            .ok_or_else(|| io::Error::other("the kernel does not say where a mount is"))
    };
    let mut fs_type = printable(text(found.fs_type)?);
    if found.mask as u32 & linux::STATMOUNT_FS_SUBTYPE != 0 {
        fs_type = format!("{fs_type}.{}", printable(text(found.fs_subtype)?));
    }
    let group = |id: u64| u32::try_from(id).ok().filter(|id| *id != 0);
    let mount = Mount {
        id: found.mnt_id_old,
        parent: found.mnt_parent_id_old,
        device: Device(found.sb_dev_major, found.sb_dev_minor),
        root: OsStr::from_bytes(text(found.mnt_root)?).into(),
        point: OsStr::from_bytes(text(found.mnt_point)?).into(),
        fs_type,
        shared: group(found.mnt_peer_group),
        master: group(found.mnt_master),
    };
    Ok((mount, found.mnt_parent_id))
}

fn request(mnt_id: u64, param: u64) -> linux::mnt_id_req {
    linux::mnt_id_req {
        size: linux::MNT_ID_REQ_SIZE_VER0,
        spare: 0,
        mnt_id,
        param,
        mnt_ns_id: 0,
    }
}
