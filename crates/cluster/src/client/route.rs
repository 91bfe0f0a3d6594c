//! Goes to the API server directly or through a proxy, by the rules of the kubelet and kubectl.
//!
//! kube-client's own support fails on a `NO_PROXY` that ends with a comma, and compares it with the proxy's address
//! instead of the server's.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::Uri;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioExecutor;
use kube::client::ConfigExt;
use kube::client::retry::RetryPolicy;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};

/// Stands for no `proxy-url`, which keeps kube-client from putting the environment's in its place.
const NO_URL: &str = "unset://unset/";
const KEEPALIVE: Duration = Duration::from_secs(15);
const UNWATCHED_WAIT: Duration = Duration::from_secs(120);

/// The config's `proxy_url` is the kubeconfig's own, if it has one.
pub async fn load(mut kubeconfig: Kubeconfig, options: &KubeConfigOptions) -> Result<Config> {
    for cluster in kubeconfig
        .clusters
        .iter_mut()
        .filter_map(|named| named.cluster.as_mut())
    {
        cluster.proxy_url = cluster
            .proxy_url
            .take()
            .filter(|url| !url.is_empty())
            .or(Some(NO_URL.into()));
    }
    let mut config = Config::from_custom_kubeconfig(kubeconfig, options).await?;
    config.proxy_url.take_if(|url| *url == NO_URL);
    if let Some(cluster) = config
        .auth_info
        .exec
        .as_mut()
        .and_then(|exec| exec.cluster.as_mut())
    {
        cluster.proxy_url.take_if(|url| url == NO_URL);
    }
    Ok(config)
}

pub fn client(mut config: Config) -> Result<Client> {
    let proxy = match config.proxy_url.take() {
        Some(url) => Some(
            matched(&config.cluster_url, &url.to_string(), "")
                .context("proxy-url is no proxy's URL")?,
        ),
        None => from_environment(&config.cluster_url, |name| std::env::var(name).ok()),
    };
    let Some(proxy) = proxy else {
        return Ok(config.try_into()?);
    };
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(config.connect_timeout);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    match proxy.uri().scheme_str().unwrap_or_default() {
        "http" | "https" => {
            // As in Go, a proxy that speaks TLS is trusted by the cluster's authority.
            let mut trust = Config::new(proxy.uri().clone());
            trust.root_cert = config.root_cert.clone();
            trust.accept_invalid_certs = config.accept_invalid_certs;
            let tunnel = Tunnel::new(
                proxy.uri().clone(),
                trust.rustls_https_connector_with_connector(tcp)?,
            );
            through(
                proxy
                    .basic_auth()
                    .into_iter()
                    .cloned()
                    .fold(tunnel, Tunnel::with_auth),
                &config,
            )
        }
        "socks5" | "socks5h" => {
            let socks = SocksV5::new(proxy.uri().clone(), tcp);
            let with_auth = |socks: SocksV5<_>, (user, password): (&str, &str)| {
                socks.with_auth(user.into(), password.into())
            };
            through(proxy.raw_auth().into_iter().fold(socks, with_auth), &config)
        }
        scheme => bail!("a {scheme} proxy is not supported"),
    }
}

fn through<C>(connector: C, config: &Config) -> Result<Client>
where
    C: Service<Uri, Future: Send, Error: std::error::Error + Send + Sync>
        + Clone
        + Send
        + Sync
        + 'static,
    C::Response: Connection + Read + Write + Send + Unpin,
{
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .build(config.rustls_https_connector_with_connector(connector)?);
    let wait = config.read_timeout.unwrap_or(UNWATCHED_WAIT);
    let in_time = tower::service_fn(move |request| {
        let response = tokio::time::timeout(wait, http.clone().oneshot(request));
        async { Ok::<_, BoxError>(response.await??) }
    });
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .retry(RetryPolicy::server_retry())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service(in_time);
    Ok(Client::new(service, &config.default_namespace))
}

/// The matcher knows hosts, suffixes, addresses and ranges. The rest of Go's rules is here.
pub fn from_environment(
    server: &Uri,
    variable: impl Fn(&str) -> Option<String>,
) -> Option<Intercept> {
    let either_case = |name: &str| {
        [name, &name.to_lowercase()]
            .into_iter()
            .filter_map(&variable)
            .find(|it| !it.is_empty())
    };
    let (name, usual_port) = if server.scheme_str() == Some("http") {
        ("HTTP_PROXY", 80)
    } else {
        ("HTTPS_PROXY", 443)
    };
    let host = unbracketed(server.host()?).to_lowercase();
    let port = server.port_u16().unwrap_or(usual_port);
    if host == "localhost"
        || host
            .parse()
            .is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
    {
        return None;
    }
    let exceptions = either_case("NO_PROXY").unwrap_or_default().to_lowercase();
    let mut for_this_port = Vec::new();
    for entry in exceptions.split(',').map(str::trim) {
        if entry == "*" {
            return None;
        }
        let with_port = entry
            .rsplit_once(':')
            .filter(|(name, _)| name.ends_with(']') || !name.contains(':'));
        let name = match with_port {
            Some((_, only)) if only.parse() != Ok(port) => continue,
            Some((name, _)) => name,
            None => entry,
        };
        let name = name
            .strip_prefix('*')
            .filter(|suffix| suffix.starts_with('.'))
            .unwrap_or(unbracketed(name));
        // A leading dot means the subdomains alone.
        if name.strip_prefix('.') != Some(&host) {
            for_this_port.push(name);
        }
    }
    matched(server, &either_case(name)?, &for_this_port.join(","))
}

fn matched(server: &Uri, proxy: &str, exceptions: &str) -> Option<Intercept> {
    Matcher::builder()
        .all(proxy)
        .no(exceptions)
        .build()
        .intercept(server)
}

fn unbracketed(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}
