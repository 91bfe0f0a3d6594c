//! `/metrics`, `/healthz` and `/readyz` over HTTP/1.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::OptionFuture;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Response, StatusCode};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Metrics;
use crate::cri::Client;

/// One more connection closes the oldest, so idle ones can neither use up descriptors nor shut out a probe.
const MAX_CONNECTIONS: usize = 32;
const CONNECTION_LIFE: Duration = Duration::from_secs(10);
const READY_WITHIN: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(5);
const RETRY: Duration = Duration::from_millis(500);
const LARGEST_METRICS: u64 = 1 << 20;

type Forward = watch::Receiver<Option<SocketAddr>>;

const PLAIN: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves until it is dropped. `/readyz` passes while `probe` gets an answer to Status, so a client of the proxy's
/// own socket proves the whole path.
pub async fn serve(metrics: Metrics, address: SocketAddr, probe: Client) -> Infallible {
    serve_or_forward(metrics, address, probe, watch::channel(None).1).await
}

/// While `proxy` has an address, `/metrics` gives those from there. So one scrape of the agent covers either.
pub async fn serve_or_forward(
    metrics: Metrics,
    address: SocketAddr,
    probe: Client,
    proxy: Forward,
) -> Infallible {
    let page = move |path| answer(path, metrics.clone(), probe.clone(), *proxy.borrow());
    serve_pages(address, page).await
}

pub enum Page {
    Metrics(String),
    /// Of a probe, or why there are no metrics.
    Verdict(Result<(), String>),
    Missing,
}

/// Serves what `page` gives for each path.
pub async fn serve_pages<F: Future<Output = Page> + Send + 'static>(
    address: SocketAddr,
    page: impl Fn(String) -> F + Clone + Send + Sync + 'static,
) -> Infallible {
    let listener = listen(address).await;
    let mut connections: VecDeque<AbortOnDropHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front();
            // Its descriptor is free only once its task has run again.
            tokio::task::yield_now().await;
        }
        connections.push_back(AbortOnDropHandle::new(tokio::spawn(connection(
            stream,
            page.clone(),
        ))));
    }
}

/// A predecessor holds the port for a moment, and another program may for good. Neither must stop the relay.
async fn listen(address: SocketAddr) -> TcpListener {
    let mut pause = FIRST_RETRY;
    let mut warned = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => {
                tracing::info!(address = %listener.local_addr().unwrap_or(address), "serving metrics");
                return listener;
            }
            Err(error) if pause == RETRY && !warned => {
                warned = true;
                tracing::warn!(%address, %error, "cannot serve metrics, still trying; --metrics-address moves them");
            }
            Err(_) => {}
        }
        sleep(pause).await;
        pause = RETRY.min(pause * 2);
    }
}

async fn connection<F: Future<Output = Page>>(stream: TcpStream, page: impl Fn(String) -> F) {
    let service = hyper::service::service_fn(|request: http::Request<_>| {
        let head = request.into_parts().0;
        let page = page(head.uri.path().into());
        async move {
            let plain = |status, text: &str| (status, PLAIN, format!("{text}\n"));
            let (status, kind, text) = match head.method {
                Method::GET | Method::HEAD => match page.await {
                    Page::Metrics(text) => (StatusCode::OK, OPEN_METRICS, text),
                    Page::Verdict(Ok(())) => plain(StatusCode::OK, "ok"),
                    Page::Verdict(Err(why)) => plain(StatusCode::SERVICE_UNAVAILABLE, &why),
                    Page::Missing => {
                        plain(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz")
                    }
                },
                _ => plain(StatusCode::METHOD_NOT_ALLOWED, "use GET"),
            };
            let mut response = Response::new(text);
            *response.status_mut() = status;
            response
                .headers_mut()
                .insert(CONTENT_TYPE, HeaderValue::from_static(kind));
            Ok::<_, Infallible>(response)
        }
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).max_buf_size(16 << 10);
    // A client that is slow or speaks no HTTP harms only itself.
    let _ = timeout(
        CONNECTION_LIFE,
        http.serve_connection(TokioIo::new(stream), service),
    )
    .await;
}

async fn answer(path: String, metrics: Metrics, probe: Client, proxy: Option<SocketAddr>) -> Page {
    let is_an_acting_agent = metrics.agent.get() == 1 && proxy.is_none();
    match path.as_str() {
        "/metrics" => match OptionFuture::from(proxy.map(fetch))
            .await
            .unwrap_or_else(|| Ok(metrics.render()))
        {
            Ok(text) => Page::Metrics(text),
            Err(error) => Page::Verdict(Err(format!("the proxy gives no metrics: {error:#}"))),
        },
        "/healthz" if is_an_acting_agent => Page::Verdict(metrics.health.lock().live()),
        "/readyz" if is_an_acting_agent => Page::Verdict(metrics.health.lock().ready()),
        // This runs on the relay's thread, so an answer shows that its loop turns.
        "/healthz" => Page::Verdict(Ok(())),
        "/readyz" => Page::Verdict(match timeout(READY_WITHIN, probe.status(false)).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(status)) => Err(status.message().into()),
            Err(_) => Err("the runtime does not answer Status".into()),
        }),
        _ => Page::Missing,
    }
}

async fn fetch(proxy: SocketAddr) -> anyhow::Result<String> {
    let mut reply = String::new();
    let read = async {
        let mut stream = TcpStream::connect(proxy).await?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
        stream
            .take(LARGEST_METRICS)
            .read_to_string(&mut reply)
            .await
    };
    timeout(READY_WITHIN, read).await??;
    let body = reply
        .split_once("\r\n\r\n")
        .map(|(_, body)| body)
        .filter(|body| body.ends_with("# EOF\n"));
    Ok(body
        .with_context(|| format!("{proxy} answers with something else"))?
        .into())
}
