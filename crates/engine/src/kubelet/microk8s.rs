//! MicroK8s runs the kubelet inside `kubelite`, which reads the kubelet's flags from a file.

use std::fs;
use std::io;
use std::path::Path;

use super::Kubelet;
use crate::kernel::{IoContext, process};

pub const PROCESS: &str = "kubelite";

/// None if the process has ended, or was given no kubelet to run.
pub fn kubelet(pid: i32) -> io::Result<Option<Kubelet>> {
    let kubelite = process::arguments(pid)?.map(Kubelet::with_args);
    let Some(file) = kubelite
        .as_ref()
        .and_then(|it| it.flag("--kubelet-args-file"))
    else {
        return Ok(None);
    };
    let flags = fs::read_to_string(file).doing("read", Path::new(file).display())?;
    let environment = process::read(pid, "environ", |path| fs::read(path))?;
    Ok(environment.map(|it| with_flags(&flags, &String::from_utf8_lossy(&it))))
}

/// The file names its folders through variables such as `${SNAP_DATA}`.
fn with_flags(file: &str, environment: &str) -> Kubelet {
    let variables = environment.split('\0').filter_map(|it| it.split_once('='));
    let expand = |text: String, (name, value)| text.replace(&format!("${{{name}}}"), value);
    Kubelet::with_flags_in(&variables.fold(file.into(), expand))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_file_and_its_environment_give_the_kubelets_flags() {
        let file = "--root-dir=${SNAP_COMMON}/kubelet\r\n# --root-dir=/old\r\n--kubeconfig \"${SNAP}/config\"\r\n";
        let kubelet = with_flags(file, "SNAP=/snap/1\0SNAP_COMMON=/common\0");
        assert_eq!(kubelet.root_dir(), Path::new("/common/kubelet"));
        assert_eq!(kubelet.flag("--kubeconfig"), Some("/snap/1/config"));
    }
}
