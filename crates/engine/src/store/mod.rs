//! The files that the janitor keeps on the node. Every record carries its format version, and later releases must read
//! it. `docs/files.md` lists them.

pub mod action_log;
pub mod agent;
pub mod dirs;
pub mod files;
pub mod gate;
pub mod host_binds;
pub mod install;
pub mod lock;
pub mod markers;
pub mod moves;
pub mod notes;
pub mod parked;
pub mod proxy_status;
pub mod quarantine;
pub mod vol_data;

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::kernel::{Dir, IoContext};

pub use action_log::{ActionLog, Entry};
pub use agent::AgentStatus;
pub use lock::PodLock;
pub use notes::{Note, Notes};
pub use proxy_status::ProxyStatus;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Versioned<T> {
    pub format: u32,
    #[serde(flatten)]
    pub record: T,
}

pub fn encode<T: Serialize>(record: &T) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned {
        format: FORMAT,
        record,
    })?)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    match serde_json::from_slice::<Version>(bytes)?.format {
        FORMAT => Ok(serde_json::from_slice(bytes)?),
        other => Err(io::Error::other(format!(
            "format {other} is not known to this version of cri-janitor"
        ))),
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
    )
}

/// Opens a folder of the janitor's own, making it for root alone if it is missing.
pub fn private_dir(path: &Path) -> io::Result<Dir> {
    if let Some(parent) = path.parent() {
        // The socket may share the parent, and must stay reachable for its group.
        std::fs::create_dir_all(parent).doing("create", parent.display())?;
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .doing("create", path.display())?;
    Dir::trusted(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_format_is_refused_by_name() {
        let error = decode::<notes::Note>(br#"{"format": 2}"#).unwrap_err();
        assert!(error.to_string().contains("format 2"));
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config::with_cases(256))]

        #[test]
        fn a_record_is_one_line_that_reads_back_whole_or_not_at_all(
            path: Vec<u8>,
            text: String,
            nanos: u64,
            cut: proptest::sample::Index,
        ) {
            let grace = std::time::Duration::from_nanos(nanos);
            let error = Some(planner::model::RuntimeError { kind: planner::model::StopErrorKind::Cni, text });
            let asked = Some(std::time::UNIX_EPOCH + grace);
            let netns = Some(<std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(path).into());
            let note = notes::Note { netns, stop: planner::model::StopRecord { asked, grace, succeeded: true, error } };
            let bytes = encode(&note).unwrap();
            assert!(!bytes.contains(&b'\n'));
            assert_eq!(decode::<notes::Note>(&bytes).unwrap(), note);
            assert!(decode::<notes::Note>(&bytes[..cut.index(bytes.len())]).is_err());
        }
    }
}
