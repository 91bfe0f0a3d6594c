//! A record that was read can be written and read again unchanged, and a parked name leads out of no folder.
#![no_main]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use engine::store::{decode, encode, lock, notes, proxy_status, quarantine, vol_data};
use planner::model::{Layout, Parked};
use serde::Serialize;
use serde::de::DeserializeOwned;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    survives::<notes::Note>(data);
    survives::<lock::Record>(data);
    survives::<quarantine::Record>(data);
    survives::<proxy_status::ProxyStatus>(data);
    assert!(vol_data::parse(data).is_none_or(|read| !read.driver_name.is_empty()));
    if let Some(parked) = Parked::from_name(OsStr::from_bytes(data)) {
        let layout = Layout::at("/k");
        assert_eq!(
            parked.path(&layout).bytes(),
            [layout.parked().bytes(), b"/", data].concat()
        );
        assert!(!data.contains(&b'/') && !data.contains(&0));
        let origin = layout.pod(&parked.uid).join(parked.relative());
        let parts: Vec<_> = origin
            .strip_prefix(&layout.pods)
            .unwrap()
            .components()
            .collect();
        assert!(
            parts
                .iter()
                .all(|part| matches!(part, Component::Normal(_)))
                && matches!(parts.len(), 3 | 4)
        );
        assert!(origin.starts_with(Path::new("/k/pods").join(&parked.uid).join("volumes")));
    }
});

fn survives<T: Serialize + DeserializeOwned>(data: &[u8]) {
    let Ok(record) = decode::<T>(data) else {
        return;
    };
    let written = encode(&record).unwrap();
    assert!(!written.contains(&b'\n'));
    assert_eq!(encode(&decode::<T>(&written).unwrap()).unwrap(), written);
}
