//! What the packages and the units hold.

use crate::harness::{REPO, VERSION, assert_has, here, package};

/// Each was checked against `exec_needs_mount_namespace` in systemd. Check a new one there before adding it.
const HARMLESS_SETTINGS: &str = "Description Documentation Requires After Before StartLimitIntervalSec Type ExecStart \
    ExecReload NotifyAccess Restart RestartSec WatchdogSec TimeoutStartSec TimeoutStopSec KillMode OOMScoreAdjust \
    LimitNOFILE SyslogIdentifier NoNewPrivileges CapabilityBoundingSet RestrictAddressFamilies RestrictNamespaces \
    RestrictRealtime LockPersonality MemoryDenyWriteExecute SystemCallArchitectures SystemCallFilter \
    SystemCallErrorNumber WantedBy Also";

pub fn no_setting_of_the_service_makes_a_mount_namespace() {
    let unit = std::fs::read_to_string(format!("{REPO}/systemd/cri-janitor.service")).unwrap();
    let settings: Vec<_> = unit
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once('='))
        .collect();
    assert!(settings.contains(&("Type", "notify")));
    for (setting, _) in settings {
        assert!(
            HARMLESS_SETTINGS.split(' ').any(|known| known == setting),
            "{setting} may make a mount namespace"
        );
    }
}

pub fn the_deb_and_the_rpm_hold_the_same_program_and_units() {
    let deb = package(".deb");
    let rpm = package(".rpm");
    let rpm = format!("rpm --dbpath \"$folder\" -qp {rpm}");
    let query = |options| {
        here(&format!(
            "folder=$(mktemp -d); trap 'rm -r \"$folder\"' EXIT; {rpm} {options}"
        ))
    };
    assert_eq!(
        query("--queryformat '%{NAME} %{VERSION}'"),
        format!("cri-janitor {VERSION}")
    );
    assert_has(&query("--scripts"), "cri-janitor uninstall");
    let in_rpm = query("--queryformat '[%{FILEDIGESTS} %{FILENAMES}\\n]'");
    for file in [
        "/usr/bin/cri-janitor",
        "/usr/lib/systemd/system/cri-janitor.service",
        "/usr/lib/systemd/system/cri-janitor.socket",
        "/usr/share/man/man1/cri-janitor-install.1.gz",
        "/usr/share/bash-completion/completions/cri-janitor",
    ] {
        let digest = here(&format!(
            "dpkg-deb --fsys-tarfile {deb} | tar -xO .{file} | sha256sum | cut -d' ' -f1"
        ));
        assert_has(&in_rpm, &format!("{digest} {file}"));
    }
    let sums = here(&format!(
        "cd \"$(dirname {deb})\" && sha256sum --check SHA256SUMS"
    ));
    let architectures = here(&format!("ls \"$(dirname {deb})\"/*.deb"))
        .lines()
        .count();
    assert_eq!(sums.lines().count(), 3 * architectures + 1);
}
