//! A FUSE filesystem whose daemon runs, and fails every request.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};

const INIT: u32 = 26;
/// FORGET, INTERRUPT and BATCH_FORGET.
const UNANSWERED: [u32; 3] = [2, 36, 42];

/// The daemon is a thread, which ends with the mount.
pub fn mount_at(target: &Path, errno: Errno) {
    let mut device = File::options()
        .read(true)
        .write(true)
        .open("/dev/fuse")
        .unwrap();
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other",
        device.as_raw_fd()
    );
    mount(
        Some("failing"),
        target,
        Some("fuse.failing"),
        MsFlags::empty(),
        Some(options.as_str()),
    )
    .unwrap();
    std::thread::spawn(move || {
        let mut request = vec![0; 1 << 17];
        while device.read(&mut request).is_ok() {
            let (error, body) = match u32::from_ne_bytes(request[4..8].try_into().unwrap()) {
                // Protocol 7.22, with no features and writes of one page.
                INIT => (0, [7_u32, 22, 0, 0, 0, 4096].map(u32::to_ne_bytes).concat()),
                opcode if UNANSWERED.contains(&opcode) => continue,
                _ => (-(errno as i32), Vec::new()),
            };
            let length = 16 + body.len() as u32;
            let _ = device.write(
                &[
                    &length.to_ne_bytes()[..],
                    &error.to_ne_bytes(),
                    &request[8..16],
                    &body,
                ]
                .concat(),
            );
        }
    });
}
