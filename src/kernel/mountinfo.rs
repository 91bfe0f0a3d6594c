//! Reads `/proc/PID/mountinfo` as bytes: a pod chooses the paths, and they need not be UTF-8.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStringExt;

use super::Doing;
use crate::model::{Device, Mount, MountTable, NodePath, printable};

/// About 200,000 mounts of usual length, which is twice the kernel's default limit.
pub const LARGEST_TABLE: u64 = 64 << 20;

pub fn own() -> io::Result<MountTable> {
    of("self")
}

pub fn of(pid: impl std::fmt::Display) -> io::Result<MountTable> {
    let path = format!("/proc/{pid}/mountinfo");
    File::open(&path).and_then(parse).doing("read", path)
}

/// Fails on any line that it cannot read, since a mount that is overlooked could be deleted through.
pub fn parse(source: impl Read) -> io::Result<MountTable> {
    let mut source = BufReader::with_capacity(64 << 10, source.take(LARGEST_TABLE));
    let (mut mounts, mut line) = (Vec::new(), Vec::new());
    while source.read_until(b'\n', &mut line)? > 0 {
        if source.get_ref().limit() == 0 {
            return Err(io::Error::other(format!("the mount table is over the limit of {} MiB", LARGEST_TABLE >> 20)));
        }
        let unreadable = || io::Error::other(format!("unreadable line: {}", printable(&line[..line.len().min(200)])));
        mounts.push(parse_line(&line).ok_or_else(unreadable)?);
        line.clear();
    }
    Ok(mounts.into())
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let number = |field: &[u8]| str::from_utf8(field).ok()?.parse::<u32>().ok();
    let mut fields = line.split(|byte| *byte == b' ');
    let (id, parent) = (number(fields.next()?)?, number(fields.next()?)?);
    let mut device = fields.next()?.split(|byte| *byte == b':');
    let device = Device(number(device.next()?)?, number(device.next()?)?);
    let (root, point) = (path(fields.next()?), path(fields.next()?));
    let (mut shared, mut master) = (None, None);
    for tag in fields.by_ref().skip(1).take_while(|field| *field != b"-") {
        shared = tag.strip_prefix(b"shared:").and_then(number).or(shared);
        master = tag.strip_prefix(b"master:").and_then(number).or(master);
    }
    Some(Mount { id, parent, device, root, point, fs_type: printable(fields.next()?), shared, master })
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn path(mut field: &[u8]) -> NodePath {
    let mut bytes = Vec::with_capacity(field.len());
    while let Some(at) = field.iter().position(|byte| *byte == b'\\') {
        bytes.extend_from_slice(&field[..at]);
        let (byte, length) = match field[at + 1..] {
            [a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => ((a & 7) << 6 | (b & 7) << 3 | c & 7, 4),
            _ => (b'\\', 1),
        };
        bytes.push(byte);
        field = &field[at + length..];
    }
    bytes.extend_from_slice(field);
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_propagation_and_an_empty_source() {
        let table = parse(&b"36 35 98:1 /a /b rw shared:4 master:1 - fuse.x  rw\n"[..]).unwrap();
        let mount = table.get(36).unwrap();
        assert_eq!((mount.parent, mount.device, mount.shared, mount.master), (35, Device(98, 1), Some(4), Some(1)));
        assert!(mount.is_fuse());
    }

    #[test]
    fn a_broken_or_endless_table_is_an_error() {
        assert!(parse(&b"36 35 98:1 /a\n"[..]).unwrap_err().to_string().contains("unreadable line"));
        assert!(parse(io::repeat(b'1')).unwrap_err().to_string().contains("over the limit of 64 MiB"));
    }

    proptest::proptest! {
        #![proptest_config(crate::model::seeded(256))]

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
