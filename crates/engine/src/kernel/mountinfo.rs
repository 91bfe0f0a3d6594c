//! Reads `/proc/PID/mountinfo` as bytes: a pod chooses the paths, and they need not be UTF-8.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{IoContext, subtree};
use planner::model::{Device, Layout, Mount, MountTable, NodePath, printable};

/// About 200,000 mounts of usual length, which is twice the kernel's default limit.
pub const LARGEST_TABLE: u64 = 64 << 20;
/// Below the pods' folder or the store. It is enough for any path down to a volume.
const LONGEST_KEPT_PATH: usize = 1024;
/// How long an old kernel's table is read again and again while it changes.
const SETTLING_TIME: Duration = Duration::from_secs(2);
const OWN: &str = "/proc/self/mountinfo";

/// Before Linux 5.8 a reader's place in the table is a count, so an unmount during the read makes it skip a line.
static SKIPS_LINES: LazyLock<bool> = LazyLock::new(|| {
    !nix::sys::utsname::uname()
        .is_ok_and(|kernel| keeps_its_place(&kernel.release().to_string_lossy()))
});

fn keeps_its_place(release: &str) -> bool {
    let mut numbers = release
        .split(['.', '-'])
        .map(|number| number.parse::<u32>().ok());
    numbers
        .next()
        .flatten()
        .zip(numbers.next().flatten())
        .is_some_and(|version| version >= (5, 8))
}

pub fn own() -> io::Result<MountTable> {
    whole(|| File::open(OWN)).doing("read", OWN)
}

/// None if the process has ended.
pub fn of(pid: i32) -> io::Result<Option<MountTable>> {
    super::process::read(pid, "mountinfo", |path| whole(|| File::open(path)))
}

pub fn whole(open: impl Fn() -> io::Result<File>) -> io::Result<MountTable> {
    undisturbed(open, |file| parse(file))
}

/// For the data guard, which must work on a table of any size: the mounts among the pods and the parked volumes,
/// and those that they hang from. A very long path is cut short.
pub fn of_volumes(layout: &Layout) -> io::Result<MountTable> {
    undisturbed(|| File::open(OWN), |file| parse_volumes(file, layout)).doing("read", OWN)
}

/// Those of [`of_volumes`] that concern these folders, and on an old kernel the others too.
pub fn of_folders(layout: &Layout, folders: &[&NodePath]) -> io::Result<MountTable> {
    subtree::below(folders).or_else(|_| of_volumes(layout))
}

fn has_changed(table: &File) -> nix::Result<bool> {
    Ok(poll(
        &mut [PollFd::new(table.as_fd(), PollFlags::POLLPRI)],
        PollTimeout::ZERO,
    )? > 0)
}

fn undisturbed(
    open: impl Fn() -> io::Result<File>,
    parse: impl Fn(&File) -> io::Result<MountTable>,
) -> io::Result<MountTable> {
    let deadline = Instant::now() + SETTLING_TIME;
    loop {
        let file = open()?;
        let table = parse(&file)?;
        if !*SKIPS_LINES || !has_changed(&file)? {
            return Ok(table);
        }
        if Instant::now() > deadline {
            return Err(io::Error::other(
                "it changes during every read, which this kernel may answer with gaps",
            ));
        }
    }
}

/// Fails on any line that it cannot read, since a mount that is overlooked could be deleted through.
pub fn parse(source: impl Read) -> io::Result<MountTable> {
    let mut source = source.take(LARGEST_TABLE);
    let parsed = parse_lines(&mut source, Some);
    if source.limit() == 0 {
        return Err(io::Error::other(format!(
            "the mount table is over the limit of {} MiB",
            LARGEST_TABLE >> 20
        )));
    }
    parsed
}

fn parse_volumes(source: impl Read, layout: &Layout) -> io::Result<MountTable> {
    parse_lines(source, |mount| {
        let is_near =
            |dir: &&NodePath| mount.point.starts_with(dir) || dir.starts_with(&mount.point);
        let longest = [&layout.pods, &layout.store]
            .into_iter()
            .find(is_near)?
            .bytes()
            .len()
            + LONGEST_KEPT_PATH;
        let cut = |path: &NodePath| {
            OsStr::from_bytes(path.bytes().get(..longest).unwrap_or(path.bytes())).into()
        };
        Some(Mount {
            point: cut(&mount.point),
            root: cut(&mount.root),
            ..mount
        })
    })
}

fn parse_lines(source: impl Read, keep: impl Fn(Mount) -> Option<Mount>) -> io::Result<MountTable> {
    let mut source = BufReader::with_capacity(64 << 10, source);
    let mut mounts = Vec::new();
    let mut line = Vec::new();
    while source.read_until(b'\n', &mut line)? > 0 {
        let unreadable = || {
            io::Error::other(format!(
                "unreadable line: {}",
                printable(&line[..line.len().min(200)])
            ))
        };
        mounts.extend(keep(parse_line(&line).ok_or_else(unreadable)?));
        line.clear();
    }
    Ok(mounts.into())
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let number = |field: &[u8]| str::from_utf8(field).ok()?.parse::<u32>().ok();
    let mut fields = line.split(|byte| *byte == b' ');
    let id = number(fields.next()?)?;
    let parent = number(fields.next()?)?;
    let mut device = fields.next()?.split(|byte| *byte == b':');
    let device = Device(number(device.next()?)?, number(device.next()?)?);
    let root = path(fields.next()?);
    let point = path(fields.next()?);
    let mut shared = None;
    let mut master = None;
    for tag in fields.by_ref().skip(1).take_while(|field| *field != b"-") {
        shared = tag.strip_prefix(b"shared:").and_then(number).or(shared);
        master = tag.strip_prefix(b"master:").and_then(number).or(master);
    }
    Some(Mount {
        id,
        parent,
        device,
        root,
        point,
        fs_type: printable(fields.next()?),
        shared,
        master,
    })
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn path(mut field: &[u8]) -> NodePath {
    let mut bytes = Vec::with_capacity(field.len());
    while let Some(at) = field.iter().position(|byte| *byte == b'\\') {
        bytes.extend_from_slice(&field[..at]);
        let (byte, length) = match field[at + 1..] {
            [a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                ((a & 7) << 6 | (b & 7) << 3 | c & 7, 4)
            }
            _ => (b'\\', 1),
        };
        bytes.push(byte);
        field = &field[at + length..];
    }
    bytes.extend_from_slice(field);
    OsString::from_vec(bytes).into()
}

/// Asks the disk only about what is no mount point, since that could hang.
pub fn exists(mounts: &MountTable, path: &Path) -> io::Result<bool> {
    Ok(mounts.is_mount_point(path)
        || super::if_present(path.symlink_metadata())
            .doing("stat", NodePath::from(path))?
            .is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_propagation_and_an_empty_source() {
        let table = parse(&b"36 35 98:1 /a /b rw shared:4 master:1 - fuse.x  rw\n"[..]).unwrap();
        let mount = table.get(36).unwrap();
        assert_eq!(
            (mount.parent, mount.device, mount.shared, mount.master),
            (35, Device(98, 1), Some(4), Some(1))
        );
        assert!(mount.is_fuse());
    }

    #[test]
    fn a_broken_or_endless_table_is_an_error() {
        assert!(
            parse(&b"36 35 98:1 /a\n"[..])
                .unwrap_err()
                .to_string()
                .contains("unreadable line")
        );
        assert!(
            parse(io::repeat(b'1'))
                .unwrap_err()
                .to_string()
                .contains("over the limit of 64 MiB")
        );
    }

    #[test]
    fn a_kernel_is_trusted_only_if_it_says_that_it_is_new_enough() {
        assert!(
            ["5.8.0-63-generic", "5.10.0", "6.1", "10.0-rc1"]
                .into_iter()
                .all(keeps_its_place)
        );
        assert!(
            !["4.18.0-553.el8_10.x86_64", "5.4.283", "5.7.19", "", "new"]
                .into_iter()
                .any(keeps_its_place)
        );
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config::with_cases(256))]

        #[test]
        fn any_path_comes_back_as_it_was(name in proptest::collection::vec(1u8.., 1..40)) {
            let escaped = name.iter().flat_map(|byte| match byte {
                b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
                _ => vec![*byte],
            });
            let line = [b"2 1 0:1 / /".to_vec(), escaped.collect(), b" rw - tmpfs tmpfs rw\n".to_vec()].concat();
            assert_eq!(parse(&line[..]).unwrap().all()[0].point.bytes()[1..], name);
        }

        #[test]
        fn a_damaged_table_is_refused_or_loses_no_line(damage: Vec<(proptest::sample::Index, u8)>) {
            let mut text = b"36 35 98:1 /a /b\\040c rw shared:4 master:1 - ext4 /dev/a rw\n".repeat(4);
            damage.iter().take(3).for_each(|(at, byte)| *at.get_mut(&mut text) = *byte);
            if let Ok(table) = parse(&text[..]) {
                assert_eq!(table.all().len(), text.split_inclusive(|byte| *byte == b'\n').count());
            }
        }
    }
}
