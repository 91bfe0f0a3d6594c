//! Config files that are lost or half written, on a real filesystem.

use std::fs::{self, File};
use std::io::Write;
use std::time::SystemTime;

use super::*;
use crate::model::{Mode, Repair};

const CHOSEN: &str = "patience = '1m'\nmode = 'observe'\nkubelet-root = '/k'\nruntime-endpoint = '/r.sock'\n\
    [repairs]\nthaw = false\nkill = false\n";

struct Node {
    args: Config,
    file: PathBuf,
    state: PathBuf,
    _folder: tempfile::TempDir,
}

impl Node {
    fn with(text: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (file, state) = (folder.path().join("config.toml"), folder.path().join("state"));
        let args = Config { config: Some(file.clone()), state_dir: Some(state.clone()), ..Config::default() };
        let node = Self { args, file, state, _folder: folder };
        node.write(text);
        node
    }

    /// The file is left open, and looks as if that was long ago.
    fn write(&self, text: &str) -> File {
        let mut file = File::create(&self.file).unwrap();
        file.write_all(text.as_bytes()).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        file
    }

    fn serve(&self) -> Settings {
        let mut settings = Settings::resolve(&self.args).unwrap();
        settings.source.save().unwrap();
        settings
    }

    /// A child that another test is starting may hold the file open for a moment.
    fn await_good(&self, source: &mut Source) {
        let has_settled = |_| {
            source.refresh();
            source.trouble().is_none() && !source.is_partial()
        };
        assert!((0..10_000).any(has_settled), "{:?}", source.trouble());
    }
}

fn essence(settings: &Settings) -> (Policy, PathBuf, PathBuf) {
    (settings.policy.clone(), settings.kubelet_root.clone(), settings.runtime_socket.clone())
}

#[test]
fn a_file_cut_at_any_byte_changes_nothing_for_a_running_proxy_or_a_start() {
    let node = Node::with(CHOSEN);
    let mut running = node.serve();
    for end in 0..CHOSEN.len() - 1 {
        node.write(&CHOSEN[..end]);
        running.source.refresh();
        running.source.save().unwrap();
        assert_eq!(running.source.policy(), running.policy, "{end}");
        assert!(running.source.trouble().is_some(), "{end}");
        let started = Settings::resolve(&node.args).unwrap_or_else(|_| Settings::salvaged(&node.args));
        assert_eq!(essence(&started), essence(&running), "{end}");
    }
    node.write(CHOSEN);
    running.source.refresh();
    assert_eq!(running.source.trouble(), None);
}

#[test]
fn a_start_with_a_lost_file_has_the_last_good_settings_and_flags_still_win() {
    let node = Node::with(CHOSEN);
    let chosen = essence(&node.serve());
    let assert_held = |cause| {
        let settings = node.serve();
        assert_eq!(essence(&settings), chosen);
        assert!(settings.source.trouble().unwrap().contains(cause));
    };
    for blank in ["", " \r\n", "\u{feff}", "# mode = 'observe'\n", "[repairs]\n"] {
        node.write(blank);
        assert_held("holds no settings");
    }
    fs::remove_file(&node.file).unwrap();
    assert_held("is missing");
    fs::create_dir(&node.file).unwrap();
    assert_held("cannot be read");
    let forced = Settings::resolve(&Config { mode: Some(Mode::Force), ..node.args.clone() }).unwrap().policy;
    assert_eq!((forced.mode, forced.disabled, forced.parks_while_observing), (Mode::Force, chosen.0.disabled, false));

    forget_saved_copy(&node.args).unwrap();
    assert!(Settings::resolve(&node.args).is_err(), "a failed read was taken for no file");
}

#[test]
fn a_raise_waits_for_its_writer_and_what_the_file_lowers_does_not() {
    let node = Node::with("mode = 'force'\n[repairs]\nthaw = false\n");
    let mut source = node.serve().source;
    let writer = node.write("mode = 'observe'\n");
    source.refresh();
    assert_eq!((source.policy().mode, source.policy().disabled), (Mode::Observe, [Repair::Thaw].into()));
    assert!(source.trouble().unwrap().contains("open for writing"));
    drop(writer);
    node.await_good(&mut source);
    assert_eq!(source.policy().disabled, [].into());
}

#[test]
fn a_copy_that_is_stale_or_from_a_later_version_only_parks() {
    let node = Node::with("mode = 'force'\nkubelet-root = '/k'\nrepairs.park = false");
    node.serve();
    let saved = fs::read_dir(&node.state).unwrap().next().unwrap().unwrap();
    fs::rename(saved.path(), saved.path().with_extension("stale")).unwrap();
    node.write("");
    let started = node.serve();
    assert_eq!((started.policy.mode, started.policy.parks()), (Mode::Observe, true));
    assert_eq!(started.kubelet_root, Path::new("/k"));

    fs::write(saved.path(), r#"{"format": 2, "text": "mode = 'force'"}"#).unwrap();
    assert_eq!(node.serve().policy.mode, Mode::Observe);
}

#[test]
fn a_typo_keeps_the_other_lines() {
    let node = Node::with(
        "\u{feff}runtime-endpoint = '/k3s.sock'\r\nmode = observe\r\nlisten = 'tcp://x'\r\n[repairs]\r\npark = false",
    );
    let settings = Settings::salvaged(&node.args);
    assert_eq!((settings.runtime_socket.to_str(), settings.policy.parks()), (Some("/k3s.sock"), false));
}
