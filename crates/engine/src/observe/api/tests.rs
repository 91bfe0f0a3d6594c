//! Credential plugins that are real scripts, an API server that is scripted, and the choice of a proxy.

use std::path::PathBuf;

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{advance, pause, resume, sleep};

use super::*;
use crate::apiserver::plugin::Plugin;
use crate::apiserver::route;
use crate::config::Config;

const MINUTE: Duration = Duration::from_secs(60);

async fn skip(time: Duration) {
    pause();
    advance(time).await;
    resume();
}

async fn until(mut holds: impl FnMut() -> bool) {
    let wait = async {
        while !holds() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(MINUTE * 10, wait).await.unwrap();
}

/// A plugin whose tokens count its runs, and that hangs in a child while the file `hang` exists.
struct Script(tempfile::TempDir);

impl Script {
    fn new(life: Duration) -> (Self, Arc<Plugin>) {
        const SCRIPT: &str = r#"cd "$1"; echo >>runs
            test ! -e fail || { echo no role >&2; exit 3; }
            test ! -e hang || { sleep 9999 & echo $! >pid; mv pid child; wait; }
            printf '{"status": {"token": "t%s", "expirationTimestamp": "%s"}}' $(wc -l <runs) $END"#;
        let folder = tempfile::tempdir().unwrap();
        let end = json!([{"name": "END", "value": jiff::Timestamp::now() + life}]);
        let config =
            json!({"command": "sh", "args": ["-c", SCRIPT, "sh", folder.path()], "env": end});
        (
            Self(folder),
            Plugin::new(serde_json::from_value(config).unwrap()),
        )
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn runs(&self) -> usize {
        std::fs::read(self.file("runs")).unwrap_or_default().len()
    }
}

/// Leaves each request to the test.
struct Server {
    url: String,
    requests: mpsc::UnboundedReceiver<Asked>,
}

struct Asked {
    head: String,
    stream: TcpStream,
}

impl Server {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sender, requests) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            loop {
                let mut stream = BufReader::new(listener.accept().await.unwrap().0);
                let mut head = String::new();
                while stream.read_line(&mut head).await.unwrap() > 2 {}
                let _ = sender.send(Asked {
                    head,
                    stream: stream.into_inner(),
                });
            }
        });
        Self { url, requests }
    }

    async fn next(&mut self) -> Asked {
        timeout(MINUTE, self.requests.recv())
            .await
            .expect("a request")
            .unwrap()
    }

    /// The node has the folder of the pod `here`.
    fn cluster(&self, folder: &tempfile::TempDir) -> Cluster {
        let kubeconfig = json!({"current-context": "a", "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": self.url}}]});
        std::fs::write(folder.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        std::fs::create_dir_all(folder.path().join("pods/here")).unwrap();
        let kubeconfig = Some(folder.path().join("kubeconfig"));
        let kubelet_root = Some(folder.path().into());
        Cluster::new(&Settings::without_file(&Config {
            kubeconfig,
            kubelet_root,
            ..Config::default()
        }))
    }
}

impl Asked {
    async fn answer(mut self, code: u16, body: serde_json::Value) {
        let response = format!("HTTP/1.1 {code} -\r\nconnection: close\r\n\r\n{body}");
        self.stream.write_all(response.as_bytes()).await.unwrap();
    }

    async fn list_one_pod(self) {
        let items = json!([{"metadata": {"uid": "here"}}]);
        self.answer(
            200,
            json!({"kind": "PodList", "metadata": {"resourceVersion": "7"}, "items": items}),
        )
        .await;
    }
}

#[tokio::test]
async fn a_hung_plugin_runs_once_is_killed_with_its_children_and_is_tried_again() {
    let (script, plugin) = Script::new(MINUTE * 60);
    std::fs::write(script.file("hang"), "").unwrap();
    let hang = async {
        until(|| script.file("child").exists()).await;
        skip(MINUTE).await;
    };
    for outcome in tokio::join!(join_all((0..5).map(|_| plugin.credential())), hang).0 {
        assert_eq!(
            outcome.err().unwrap().to_string(),
            "the credential plugin sh: no answer in 60s"
        );
    }
    assert_eq!(script.runs(), 1);
    let child = format!(
        "/proc/{}/cmdline",
        std::fs::read_to_string(script.file("child"))
            .unwrap()
            .trim()
    );
    until(|| std::fs::read(&child).unwrap_or_default().is_empty()).await;

    std::fs::rename(script.file("hang"), script.file("fail")).unwrap();
    skip(MINUTE).await;
    assert!(
        plugin
            .credential()
            .await
            .err()
            .unwrap()
            .to_string()
            .ends_with("exit status: 3: no role")
    );
    std::fs::remove_file(script.file("fail")).unwrap();
    skip(MINUTE).await;
    plugin.credential().await.unwrap();
}

#[tokio::test]
async fn a_token_is_kept_until_it_is_refused_or_old_and_serves_while_its_renewal_hangs() {
    let (script, plugin) = Script::new(MINUTE * 60);
    let mut server = Server::start().await;
    let client = client::with_plugin(kube::Config::new(server.url.parse().unwrap()), plugin);
    let mut ask = async |token: &str, code| {
        let answer = async {
            let asked = server.next().await;
            assert!(
                asked.head.contains(&format!("Bearer {token}\r")),
                "{}",
                asked.head
            );
            asked.answer(code, json!({})).await;
        };
        let request = http::Request::get("/").body(Vec::new()).unwrap();
        assert_eq!(
            tokio::join!(client.request_text(request), answer).0.is_ok(),
            code == 200
        );
    };
    ask("t1", 200).await;
    skip(MINUTE).await;
    ask("t1", 401).await;
    ask("t2", 200).await;
    std::fs::write(script.file("hang"), "").unwrap();
    skip(MINUTE * 40).await;
    ask("t2", 200).await;
    until(|| script.file("child").exists()).await;
    ask("t2", 200).await;
    assert_eq!(script.runs(), 3);
}

#[tokio::test]
async fn a_slow_api_server_gives_a_link_and_proves_absence() {
    let mut server = Server::start().await;
    let folder = tempfile::tempdir().unwrap();
    let cluster = server.cluster(&folder);
    tokio::spawn(cluster.clone().watch(drop));
    let list = server.next().await;
    skip(Duration::from_secs(20)).await;
    list.list_one_pod().await;
    let watch = server.next().await;
    assert!(
        watch.head.contains("watch=true") && cluster.error().is_none(),
        "{}",
        watch.head
    );

    let looked = SystemTime::now();
    cluster
        .settle(&["gone".into()].into(), looked, Duration::from_millis(1))
        .await;
    let list = server.next().await;
    skip(Duration::from_secs(20)).await;
    list.list_one_pod().await;
    until(|| cluster.presence("gone").0 != ApiPresence::Unknown).await;
    // It may have been deleted just before the answer.
    let at_the_answer = |since| since >= looked + Duration::from_secs(20);
    assert!(
        matches!(cluster.presence("gone").0, ApiPresence::Absent { since, .. } if at_the_answer(since))
    );
}

#[tokio::test]
async fn an_answer_that_is_no_whole_list_proves_nothing() {
    let part = json!({"kind": "PodList", "metadata": {"resourceVersion": "7", "continue": "more"}, "items": []});
    for body in [
        json!({}),
        json!({"kind": "Status", "metadata": {"resourceVersion": "7"}}),
        part,
    ] {
        let mut server = Server::start().await;
        let folder = tempfile::tempdir().unwrap();
        let cluster = server.cluster(&folder);
        tokio::join!(cluster.connect_once(), async {
            server.next().await.list_one_pod().await
        });
        let seen = ["alive".into()].into();
        let answer = async { server.next().await.answer(200, body).await };
        tokio::join!(cluster.settle(&seen, SystemTime::now(), MINUTE), answer);
        assert_eq!(
            (cluster.error(), cluster.presence("alive").0),
            (None, ApiPresence::Unknown)
        );
    }
}

#[tokio::test]
async fn a_silent_watch_is_renewed_and_the_link_falls_if_that_is_not_answered() {
    let mut server = Server::start().await;
    let folder = tempfile::tempdir().unwrap();
    let cluster = server.cluster(&folder);
    tokio::spawn(cluster.clone().watch(drop));
    server.next().await.list_one_pod().await;
    let mut silent = server.next().await;
    let added =
        json!({"type": "ADDED", "object": {"metadata": {"uid": "new", "resourceVersion": "8"}}});
    silent
        .stream
        .write_all(format!("HTTP/1.1 200 -\r\n\r\n{added}\n").as_bytes())
        .await
        .unwrap();
    until(|| cluster.presence("new").0 != ApiPresence::Unknown).await;
    skip(MINUTE * 2).await;
    let renewed = server.next().await;
    assert!(
        renewed.head.contains("resourceVersion=8") && cluster.error().is_none(),
        "{}",
        renewed.head
    );
    skip(MINUTE * 2).await;
    until(|| cluster.error().is_some()).await;
    assert_eq!(cluster.presence("new").0, ApiPresence::Unknown);
}

#[tokio::test]
async fn an_odd_pod_does_not_end_the_watch() {
    let mut server = Server::start().await;
    let folder = tempfile::tempdir().unwrap();
    let cluster = server.cluster(&folder);
    tokio::spawn(cluster.clone().watch(drop));
    server.next().await.list_one_pod().await;
    let mut watch = server.next().await;
    let mut answer = String::from("HTTP/1.1 200 -\r\n\r\n");
    for metadata in [
        json!({"uid": "here", "deletionTimestamp": 7}),
        json!(null),
        json!({"uid": "new"}),
    ] {
        answer += &format!(
            "{}\n",
            json!({"type": "MODIFIED", "object": {"metadata": metadata}})
        );
    }
    watch.stream.write_all(answer.as_bytes()).await.unwrap();
    until(|| cluster.error().is_some() || cluster.presence("new").0 != ApiPresence::Unknown).await;
    assert_eq!(cluster.error(), None);
    assert_eq!(cluster.presence("here").0, ApiPresence::Unknown);
}

#[test]
fn a_proxy_is_chosen_as_go_chooses_it() {
    let cases = [
        ("api.test", "", true),
        ("localhost:6443", "", false),
        ("127.0.0.2", "", false),
        ("[::1]:6443", "", false),
        ("10.0.0.1", "a, *", false),
        ("api.test", "a b,,API.test ,", false),
        ("eks.api.test", "api.test", false),
        ("myapi.test", "api.test", true),
        ("eks.api.test", ".api.test", false),
        ("eks.api.test", "*.api.test", false),
        ("api.test", ".api.test,*.api.test", true),
        ("api.test", "api.test:443", false),
        ("api.test:6443", "api.test:443", true),
        ("10.0.0.1:6443", "10.0.0.1", false),
        ("10.0.0.1:6443", "10.0.0.1:6443", false),
        ("10.0.0.1:6443", "10.0.0.1:443,10.1.0.0/16", true),
        ("10.0.0.1:6443", "10.0.0.0/8", false),
        ("[fd00::1]:6443", "fd00::1", false),
        ("[fd00::1]:6443", "[fd00::1]:6443", false),
        ("[fd00::1]:6443", "[fd00::1]:443", true),
        ("[fd00::1]", "fd00::/8", false),
    ];
    for (server, exceptions, is_used) in cases {
        let variable = |name: &str| match name {
            "HTTPS_PROXY" => Some(String::new()),
            "https_proxy" => Some("proxy.test:3128".into()),
            "NO_PROXY" => Some(exceptions.into()),
            _ => None,
        };
        let proxy =
            route::from_environment(&format!("https://{server}").parse().unwrap(), variable);
        let expected = is_used.then(|| "http://proxy.test:3128/".into());
        assert_eq!(
            proxy.map(|proxy| proxy.uri().to_string()),
            expected,
            "{server} with {exceptions:?}"
        );
    }
}
