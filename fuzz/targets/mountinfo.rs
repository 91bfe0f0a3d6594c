//! A table that parses has lost no line and no byte, and its indexes agree with a plain scan.
#![no_main]

use std::collections::HashSet;
use std::path::Path;

use engine::kernel::mountinfo::parse;
use planner::model::{Mount, MountTable};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(table) = parse(data) {
        assert_eq!(
            table.all().len(),
            data.split_inclusive(|byte| *byte == b'\n').count()
        );
        let paths = |table: &MountTable| -> Vec<_> {
            table
                .all()
                .iter()
                .map(|mount| [&mount.root, &mount.point].map(|path| path.bytes().to_vec()))
                .collect()
        };
        assert_eq!(paths(&parse(&written(&table)[..]).unwrap()), paths(&table));
        check(&table);
    }
    check(&tangle(data));
});

/// As the kernel writes it.
fn written(table: &MountTable) -> Vec<u8> {
    let mut text = vec![];
    for mount in table.all() {
        text.extend(format!("{} {} 0:1", mount.id, mount.parent).bytes());
        for path in [&mount.root, &mount.point] {
            text.push(b' ');
            for byte in path.bytes() {
                match byte {
                    b' ' | b'\t' | b'\n' | b'\\' => text.extend(format!("\\{byte:03o}").bytes()),
                    _ => text.push(*byte),
                }
            }
        }
        text.extend(b" rw - tmpfs tmpfs rw\n");
    }
    text
}

/// Few IDs and few names, so that stacks, cycles and names on either side of `/` in sort order are common.
fn tangle(data: &[u8]) -> MountTable {
    let mount = |(id, pair): (u32, &[u8])| {
        let names = (0..pair[1] & 3)
            .map(|depth| ["/a", "/a-", "/a0", "/b"][usize::from(pair[1] >> (2 + 2 * depth) & 3)]);
        let point = Some(names.collect::<String>())
            .filter(|point| !point.is_empty())
            .unwrap_or("/".into());
        Mount {
            id,
            parent: u32::from(pair[0] % 16),
            point: point.into(),
            ..Mount::default()
        }
    };
    (1..=12)
        .zip(data.chunks_exact(2))
        .map(mount)
        .collect::<Vec<_>>()
        .into()
}

fn ids<'a>(mounts: impl IntoIterator<Item = &'a Mount>) -> Vec<u32> {
    let mut ids: Vec<_> = mounts.into_iter().map(|mount| mount.id).collect();
    ids.sort();
    ids
}

fn check(table: &MountTable) {
    let all = table.all();
    let has_unique_ids = all
        .iter()
        .map(|mount| mount.id)
        .collect::<HashSet<_>>()
        .len()
        == all.len();
    let scan = |keep: &dyn Fn(&Mount) -> bool| ids(all.iter().filter(|mount| keep(mount)));
    for mount in all.iter().take(12) {
        let dir: &Path = &mount.point;
        let bytes = mount.point.bytes();
        let is_at = |other: &Mount| other.point.bytes() == bytes;
        let is_child = |other: &Mount| other.parent == mount.id && other.id != mount.id;
        let is_below = |other: &Mount| {
            other
                .point
                .bytes()
                .strip_prefix(bytes)
                .is_some_and(|rest| rest.starts_with(b"/"))
        };
        assert_eq!(ids(table.at(dir)), scan(&is_at));
        assert_eq!(ids(table.children(mount.id)), scan(&is_child));
        assert_eq!(
            ids(table.children_at(mount, dir)),
            scan(&|other| is_child(other) && is_at(other))
        );
        assert_eq!(
            ids(table.within(dir)),
            scan(&|other| is_at(other) || is_below(other))
        );
        assert!(
            table
                .trees_within(dir)
                .iter()
                .all(|base| is_at(base) || is_below(base))
        );
        assert!(
            table
                .resolve(dir)
                .is_none_or(|found| found.point.bytes() == b"/" || dir.starts_with(&found.point))
        );

        let order = table.unmount_order(mount);
        assert!(order.len() <= all.len() + 1 && order.last() == Some(&mount));
        let lineage = |from: &Mount| {
            let parent = |id: &u32| Some(table.parent(table.get(*id)?)?.id);
            std::iter::successors(Some(from.id), parent).take(all.len() + 1)
        };
        if has_unique_ids && lineage(mount).count() <= all.len() {
            let descendants = all
                .iter()
                .filter(|other| lineage(other).any(|id| id == mount.id));
            assert_eq!(ids(order.iter().copied()), ids(descendants));
            for (index, each) in order.iter().enumerate() {
                assert!(
                    !order[index + 1..]
                        .iter()
                        .any(|later| later.parent == each.id),
                    "a parent before its child"
                );
            }
        }
    }
}
