//! Config files that change or are lost, on a real filesystem.

use std::fs;
use std::time::Instant;

use super::file::CONFIRM_AFTER;
use super::*;
use planner::model::{Mode, Repair};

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
        let file = folder.path().join("config.toml");
        let state = folder.path().join("state");
        let args = Config {
            config: Some(file.clone()),
            state_dir: Some(state.clone()),
            ..Config::default()
        };
        let node = Self {
            args,
            file,
            state,
            _folder: folder,
        };
        node.write(text);
        node
    }

    fn write(&self, text: &str) {
        fs::write(&self.file, text).unwrap();
    }

    fn serve(&self) -> Settings {
        let mut settings = Settings::resolve(&self.args).unwrap();
        settings.source.save().unwrap();
        settings
    }

    /// None stands for a missing file.
    fn start_pod(&mut self, text: Option<&str>) -> Settings {
        self.write(text.unwrap_or_default());
        self.args.config = None;
        self.args.pod = Some(PodConfig {
            config_file: text.map(|_| self.file.clone()),
            node_name: Some("n1".into()),
        });
        self.serve()
    }

    fn saved_copy(&self) -> PathBuf {
        let mut files = fs::read_dir(&self.state)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        files
            .find(|file| {
                file.extension()
                    .is_some_and(|extension| extension == "json")
            })
            .unwrap()
    }
}

fn read_twice(file: &mut ConfigFile) {
    let now = Instant::now();
    file.refresh(now);
    assert_eq!(file.refresh(now + CONFIRM_AFTER), None);
}

fn essence(settings: &Settings) -> (Policy, PathBuf, PathBuf) {
    (
        settings.policy.clone(),
        settings.kubelet_root.clone(),
        settings.runtime_socket.clone(),
    )
}

#[track_caller]
fn assert_only_parks(settings: &Settings) {
    assert_eq!(settings.policy.mode, Mode::Observe);
    assert!(settings.policy.parks());
    assert!(
        settings
            .source
            .trouble()
            .unwrap()
            .contains("No copy of it is saved")
    );
}

#[test]
fn a_change_counts_once_two_reads_agree() {
    let node = Node::with("mode = 'repair'\n[repairs]\nthaw = false\n");
    let mut file = node.serve().source;
    let start = Instant::now();
    node.write("mode = 'force'\n");
    assert_eq!(file.refresh(start), Some(CONFIRM_AFTER));
    assert_eq!(
        file.refresh(start + CONFIRM_AFTER / 2),
        Some(CONFIRM_AFTER / 2)
    );
    node.write("mode = 'force'\n[repairs]\nkill = false\n");
    assert_eq!(file.refresh(start + CONFIRM_AFTER), Some(CONFIRM_AFTER));
    assert_eq!(
        (file.policy().mode, file.policy().disabled),
        (Mode::Repair, [Repair::Thaw].into())
    );
    assert_eq!(file.refresh(start + CONFIRM_AFTER * 2), None);
    assert_eq!(
        (file.policy().mode, file.policy().disabled),
        (Mode::Force, [Repair::Kill].into())
    );
}

#[test]
fn the_end_of_the_file_can_be_removed() {
    let node = Node::with("mode = 'repair'\n[repairs]\nthaw = false\n");
    node.serve();
    node.write("mode = 'repair'\n");
    assert_eq!(node.serve().policy.disabled, [].into());
}

#[test]
fn a_file_cut_at_any_byte_does_not_end_observe_mode() {
    let node = Node::with(CHOSEN);
    let mut running = node.serve().source;
    for end in 0..CHOSEN.len() {
        node.write(&CHOSEN[..end]);
        read_twice(&mut running);
        running.save().unwrap();
        assert_eq!(running.policy().mode, Mode::Observe, "{end}");
        assert_eq!(
            Settings::despite_errors(&node.args).policy.mode,
            Mode::Observe,
            "{end}"
        );
    }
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
    for blank in [
        "",
        " \r\n",
        "\u{feff}",
        "# mode = 'observe'\n",
        "[repairs]\n",
    ] {
        node.write(blank);
        assert_held("holds no settings");
    }
    fs::remove_file(&node.file).unwrap();
    assert_held("is missing");
    fs::create_dir(&node.file).unwrap();
    assert_held("cannot be read");
    let forced = Settings::resolve(&Config {
        mode: Some(Mode::Force),
        ..node.args.clone()
    })
    .unwrap()
    .policy;
    assert_eq!(
        (forced.mode, forced.disabled, forced.parks_while_observing),
        (Mode::Force, chosen.0.disabled, false)
    );

    forget_saved_copy(&node.args).unwrap();
    assert!(
        Settings::resolve(&node.args).is_err(),
        "a failed read was taken for no file"
    );
}

#[test]
fn a_typo_is_an_error_and_no_line_of_that_file_counts() {
    let node = Node::with("mode = 'force'\nkubelet-root = '/other'\npatiense = '1s'");
    assert!(format!("{:#}", Settings::resolve(&node.args).unwrap_err()).contains("line 3"));
    assert_only_parks(&Settings::despite_errors(&node.args));
    assert!(!node.state.exists(), "loading has written something");

    let node = Node::with(CHOSEN);
    let chosen = essence(&node.serve());
    node.write("mode = 'force'\nkubelet-root = '/other'\npatiense = '1s'");
    assert_eq!(essence(&Settings::despite_errors(&node.args)), chosen);
}

#[test]
fn a_start_with_neither_the_file_nor_its_copy_only_parks() {
    let node = Node::with(CHOSEN);
    node.serve();
    fs::remove_file(node.saved_copy()).unwrap();
    fs::remove_file(&node.file).unwrap();
    let mut settings = node.serve();
    assert_only_parks(&settings);
    node.write("patience = '1m'");
    read_twice(&mut settings.source);
    assert_eq!(settings.source.policy().mode, Mode::Observe);
    node.write("mode = 'repair'");
    read_twice(&mut settings.source);
    assert_eq!(
        (settings.source.policy().mode, settings.source.trouble()),
        (Mode::Repair, None)
    );
}

#[test]
fn a_copy_of_format_1_opens_and_any_other_only_parks() {
    let node = Node::with(CHOSEN);
    node.serve();
    node.write("");
    let copy = node.saved_copy();
    fs::write(&copy, r#"{"format":1,"text":"mode = 'force'"}"#).unwrap();
    assert_eq!(node.serve().policy.mode, Mode::Force);
    for unusable in [
        r#"{"format":2,"text":"mode = 'force'"}"#,
        r#"{"format":1,"text":"mode = 'force'\nnew = 1"}"#,
        "",
    ] {
        fs::write(&copy, unusable).unwrap();
        assert_only_parks(&node.serve());
    }
}

#[test]
fn an_emptied_or_missing_config_map_does_not_make_the_agent_repair() {
    for lost in [Some(""), Some("\n"), None] {
        let mut node = Node::with("");
        assert_only_parks(&node.start_pod(lost));
        let chosen = essence(&node.start_pod(Some(CHOSEN)));
        let restarted = node.start_pod(lost);
        assert_eq!(essence(&restarted), chosen);
        assert_eq!(restarted.node_name, "n1");
        assert!(restarted.source.trouble().is_some());
    }
}

#[test]
fn the_agents_pod_takes_a_config_map_that_is_put_back_and_no_later_change() {
    let mut node = Node::with("");
    let mut file = node.start_pod(Some("")).source;
    for text in ["mode = 'repair'", "mode = 'force'"] {
        node.write(text);
        read_twice(&mut file);
        assert_eq!((file.policy().mode, file.trouble()), (Mode::Repair, None));
    }
}

#[test]
fn the_agents_pod_takes_a_lower_mode_at_once_and_never_one_above_its_own() {
    let mut node = Node::with("");
    let mut file = node.start_pod(Some("mode = 'repair'")).source;
    for (text, mode) in [
        ("mode = 'observe'", Mode::Observe),
        ("", Mode::Observe),
        ("mode = 'force'", Mode::Repair),
    ] {
        node.write(text);
        file.refresh(Instant::now());
        assert_eq!(file.policy().mode, mode, "{text}");
    }
}

#[test]
fn flags_override_the_file() {
    let file =
        Config::parse(b"mode = 'force'\npatience = '1m'\n[repairs]\nthaw = false\nshm = true")
            .unwrap();
    let policy = Config {
        mode: Some(Mode::Observe),
        ..Config::default()
    }
    .over(&file)
    .policy();
    assert_eq!(
        (policy.mode, policy.patience),
        (Mode::Observe, Duration::from_secs(60))
    );
    assert_eq!(policy.disabled, [Repair::Thaw].into());
}

#[test]
fn the_socket_in_front_of_crio_keeps_its_name() {
    assert!(default_listen(Path::new("/var/run/crio/crio.sock")).ends_with("run/crio/crio.sock"));
    assert_eq!(
        default_listen(Path::new("/run/cri-dockerd.sock")),
        Path::new("/run/cri-janitor/cri.sock")
    );
}
