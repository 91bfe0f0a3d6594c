//! What the proxy does with the path that it is told to listen on.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use engine::proxy::Listener;
use nix::sys::stat::{Mode, SFlag, mknod};

fn error(path: &Path, runtime_socket: &Path) -> String {
    format!("{:#}", Listener::bind(path, runtime_socket).unwrap_err())
}

/// A socket's file with nothing behind it. A closed listener may live on for a moment in another test's child.
fn stale_socket(path: &Path) {
    mknod(path, SFlag::S_IFSOCK, Mode::S_IRWXU, 0).unwrap();
}

#[test]
fn the_socket_is_as_private_as_the_runtimes() {
    let folder = tempfile::Builder::new().tempdir_in("/tmp").unwrap();
    let runtime = folder.path().join("runtime.sock");
    let bind = |name: &str| {
        let path = folder.path().join(name);
        Listener::bind(&path, &runtime).unwrap();
        let file = fs::metadata(path).unwrap();
        (file.mode() & 0o777, file.uid(), file.gid())
    };
    assert_eq!(bind("new/folder/a").0, 0o600, "with no runtime to go by");

    stale_socket(&runtime);
    if nix::unistd::geteuid().is_root() {
        chown(&runtime, Some(12), Some(34)).unwrap();
    }
    let owner = fs::metadata(&runtime).unwrap();
    for (folder_mode, runtime_mode, expected) in [
        (0o711, 0o660, 0o660),
        (0o755, 0o666, 0o666),
        (0o700, 0o666, 0o600),
    ] {
        fs::set_permissions(folder.path(), Permissions::from_mode(folder_mode)).unwrap();
        fs::set_permissions(&runtime, Permissions::from_mode(runtime_mode)).unwrap();
        assert_eq!(
            bind(&format!("{folder_mode}")),
            (expected, owner.uid(), owner.gid())
        );
    }
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let [path, link, file, runtime] =
        ["a.sock", "link", "file", "runtime.sock"].map(|name| folder.path().join(name));
    stale_socket(&path);
    symlink("a.sock", &link).unwrap();
    let _live = Listener::bind(&link, &runtime).unwrap();
    for taken in [&path, &link] {
        assert!(error(taken, &runtime).contains(&format!(
            "process {} is already listening",
            std::process::id()
        )));
        UnixStream::connect(taken).unwrap();
    }

    fs::write(&file, "data").unwrap();
    assert!(error(&file, &runtime).contains("no socket"));
    assert_eq!(fs::read(&file).unwrap(), b"data");
    assert!(error(&folder.path().join("x".repeat(108)), &runtime).contains("107 bytes"));
}

#[test]
fn an_endpoint_that_is_the_proxy_itself_is_refused_by_any_name() {
    let folder = tempfile::tempdir().unwrap();
    let [path, link, alias] =
        ["a.sock", "link", "alias/a.sock"].map(|name| folder.path().join(name));
    symlink(&path, &link).unwrap();
    symlink(".", folder.path().join("alias")).unwrap();
    let refuses_all = || {
        for (listen, runtime) in [
            (&path, &path),
            (&path, &link),
            (&link, &path),
            (&path, &alias),
        ] {
            assert!(
                error(listen, runtime).contains("is the proxy's own socket"),
                "{listen:?} {runtime:?}"
            );
        }
    };
    refuses_all();
    assert!(!path.exists());
    stale_socket(&path);
    refuses_all();
    assert!(path.exists(), "a runtime that is down keeps its socket");
}

#[test]
fn only_a_listening_socket_that_is_not_the_runtimes_is_adopted() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.sock");
    let runtime = folder.path().join("runtime.sock");
    let inherited = UnixListener::bind(&path).unwrap();
    assert!(
        Listener::adopt(inherited.try_clone().unwrap(), &path)
            .unwrap_err()
            .to_string()
            .contains("own socket")
    );
    assert!(
        Listener::adopt(UnixStream::pair().unwrap().0, &runtime)
            .unwrap_err()
            .to_string()
            .contains("not listening")
    );
    assert!(Listener::adopt(fs::File::open("/dev/null").unwrap(), &runtime).is_err());
    drop(Listener::adopt(inherited, &runtime).unwrap());
    assert!(path.exists());
}
