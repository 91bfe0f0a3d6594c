//! Reads the API with get, list and watch, and remembers what it could not see.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use kube::api::{GetParams, ListParams, WatchEvent, WatchParams};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::client::brief;
use crate::client::lenient::LenientJson;
use crate::object::Object;
use crate::terminal::one_line;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const PAGE: u32 = 500;
/// With more deleted objects in a page, reading the page whole costs less than a request for each.
const GETS_FOR_A_PAGE: usize = 25;
const GETS_AT_ONCE: usize = 16;
/// Below the client's read timeout.
const WATCH_SECONDS: u32 = 45;
/// The `Date` header has whole seconds, and takes a while to arrive.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_secs(5);

/// A collection, or a part of one.
#[derive(Clone, Debug, Default)]
pub struct Query {
    root: String,
    plural: String,
    namespace: Option<String>,
    labels: Option<String>,
    fields: Option<String>,
}

impl Query {
    pub fn core(plural: &str) -> Self {
        Self {
            root: "/api/v1".into(),
            plural: plural.into(),
            ..Self::default()
        }
    }

    pub fn of(group_version: &str, plural: &str) -> Self {
        Self {
            root: format!("/apis/{group_version}"),
            ..Self::core(plural)
        }
    }

    pub fn within<'a>(self, namespace: impl Into<Option<&'a str>>) -> Self {
        let namespace = namespace.into().filter(|name| !name.is_empty());
        Self {
            namespace: namespace.map(Into::into),
            ..self
        }
    }

    pub fn labels(self, labels: Option<String>) -> Self {
        Self { labels, ..self }
    }

    pub fn fields(self, fields: impl Into<Option<String>>) -> Self {
        Self {
            fields: fields.into(),
            ..self
        }
    }

    pub fn request(&self) -> kube::core::Request {
        let Self { root, plural, .. } = self;
        kube::core::Request::new(match &self.namespace {
            Some(namespace) => format!("{root}/namespaces/{namespace}/{plural}"),
            None => format!("{root}/{plural}"),
        })
    }

    fn first_page(&self) -> ListParams {
        ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..ListParams::default().limit(PAGE)
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {attempt}: {reason}")]
pub struct Failure {
    attempt: String,
    reason: String,
    code: Option<StatusCode>,
}

impl Failure {
    fn new(attempt: &str, reason: impl ToString) -> Self {
        Self {
            attempt: one_line(attempt),
            reason: one_line(&reason.to_string()),
            code: None,
        }
    }

    fn of_client(attempt: &str, error: kube::Error) -> Self {
        Self::new(attempt, brief(&error.into()))
    }

    pub fn is_forbidden(&self) -> bool {
        self.code == Some(StatusCode::FORBIDDEN)
    }

    pub fn is_not_found(&self) -> bool {
        self.code == Some(StatusCode::NOT_FOUND)
    }
}

pub struct List {
    pub items: Vec<Value>,
    /// From which a watch goes on.
    pub version: String,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: PageMetadata,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageMetadata {
    #[serde(default)]
    resource_version: String,
    r#continue: Option<String>,
}

impl PageMetadata {
    fn next(&self) -> Option<String> {
        self.r#continue.clone().filter(|token| !token.is_empty())
    }
}

#[derive(Deserialize)]
struct Stub {
    metadata: StubMetadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StubMetadata {
    name: String,
    namespace: Option<String>,
    deletion_timestamp: Option<IgnoredAny>,
}

pub struct Api {
    client: kube::Client,
    timeout: Duration,
    /// How far the API server's clock is ahead of this machine's.
    skew: Mutex<SignedDuration>,
    unknown: Mutex<BTreeSet<String>>,
}

impl Api {
    pub fn new(client: kube::Client, timeout: Duration) -> Self {
        Self {
            client,
            timeout,
            skew: Mutex::default(),
            unknown: Mutex::default(),
        }
    }

    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// By the API server's clock, so that a wrong one here makes nothing look fresh.
    pub fn now(&self) -> Timestamp {
        let now = Timestamp::now();
        now.checked_add(*self.skew.lock()).unwrap_or(now)
    }

    /// For a read that an answer can do without. The answer then says so.
    pub fn or_unknown<T>(&self, read: Result<T, Failure>) -> Option<T> {
        read.inspect_err(|failure| self.note_unknown(failure.to_string()))
            .ok()
    }

    pub fn note_unknown(&self, what: String) {
        self.unknown.lock().insert(one_line(&what));
    }

    pub fn take_unknown(&self) -> Vec<String> {
        Vec::from_iter(std::mem::take(&mut *self.unknown.lock()))
    }

    /// None if it does not exist.
    pub async fn get(&self, query: &Query, name: &str) -> Result<Option<Value>, Failure> {
        let attempt = format!("get {} {name}", query.plural);
        let request = query.request().get(name, &GetParams::default());
        match self.send(&attempt, request).await {
            Ok(LenientJson(object)) => Ok(Some(object)),
            Err(failure) if failure.is_not_found() => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// Page by page, keeping only what is wanted, since a cluster's pods may not fit in memory.
    pub async fn list_where(
        &self,
        query: &Query,
        is_wanted: impl Fn(&Value) -> bool,
    ) -> Result<List, Failure> {
        let mut params = query.first_page();
        let mut items = Vec::new();
        loop {
            let (metadata, page) = self.page(query, &params).await?;
            items.extend(page.filter(&is_wanted));
            params.continue_token = metadata.next();
            if params.continue_token.is_none() {
                let version = metadata.resource_version;
                return Ok(List { items, version });
            }
        }
    }

    pub async fn list(&self, query: &Query) -> Result<Vec<Value>, Failure> {
        Ok(self.list_where(query, |_| true).await?.items)
    }

    /// The objects that have a deletion timestamp. Of the others it reads little more than the metadata.
    pub async fn deleted(&self, query: &Query) -> Result<List, Failure> {
        let attempt = format!("list {}", query.plural);
        let mut params = query.first_page();
        let mut items = Vec::new();
        let mut to_get = Vec::new();
        let version = loop {
            let request = query.request().list_metadata(&params);
            let stubs: Page<Stub> = self.send(&attempt, request).await?;
            let all = stubs.items.into_iter().flatten().map(|stub| stub.metadata);
            let deleted = Vec::from_iter(all.filter(|it| it.deletion_timestamp.is_some()));
            let metadata = if deleted.len() > GETS_FOR_A_PAGE {
                let (metadata, page) = self.page(query, &params).await?;
                items.extend(page.filter(Object::is_deleted));
                metadata
            } else {
                to_get.extend(deleted);
                stubs.metadata
            };
            params.continue_token = metadata.next();
            if params.continue_token.is_none() {
                break metadata.resource_version;
            }
        };
        let get = async |stub: StubMetadata| {
            let query = query.clone().within(stub.namespace.as_deref());
            self.get(&query, &stub.name).await
        };
        let got = stream::iter(to_get).map(get).buffered(GETS_AT_ONCE);
        match got.try_collect::<Vec<_>>().await {
            Ok(got) => items.extend(got.into_iter().flatten().filter(Object::is_deleted)),
            // A role may allow `list` without `get`.
            Err(failure) if failure.is_forbidden() => {
                return self.list_where(query, Object::is_deleted).await;
            }
            Err(failure) => return Err(failure),
        }
        Ok(List { items, version })
    }

    async fn page(
        &self,
        query: &Query,
        params: &ListParams,
    ) -> Result<(PageMetadata, impl Iterator<Item = Value> + use<>), Failure> {
        let attempt = format!("list {}", query.plural);
        let page: Page<LenientJson> = self.send(&attempt, query.request().list(params)).await?;
        let items = page.items.into_iter().flatten().map(|item| item.0);
        Ok((page.metadata, items))
    }

    /// Hands over each change after `version`, until the watch cannot be resumed.
    pub async fn watch(
        &self,
        query: &Query,
        mut version: String,
        mut on_change: impl FnMut(Change),
    ) -> Failure {
        let attempt = format!("watch {}", query.plural);
        loop {
            let began = tokio::time::Instant::now();
            let events = match self.begin_watch(&attempt, query, &version).await {
                Ok(events) => events,
                Err(failure) => return failure,
            };
            let mut events = std::pin::pin!(events);
            while let Some(event) = events.next().await {
                let (object, exists) = match event {
                    Ok(WatchEvent::Added(it) | WatchEvent::Modified(it)) => (it.0, true),
                    Ok(WatchEvent::Deleted(it)) => (it.0, false),
                    Ok(WatchEvent::Bookmark(mark)) => {
                        version = mark.metadata.resource_version;
                        continue;
                    }
                    Ok(WatchEvent::Error(status)) => return Failure::new(&attempt, status.message),
                    Err(error) => return Failure::of_client(&attempt, error),
                };
                version = object.text("/metadata/resourceVersion").into();
                on_change(Change { object, exists });
            }
            if began.elapsed() < Duration::from_secs(1) {
                return Failure::new(&attempt, "the API server ends the watch at once");
            }
        }
    }

    async fn begin_watch(
        &self,
        attempt: &str,
        query: &Query,
        version: &str,
    ) -> Result<impl Stream<Item = kube::Result<WatchEvent<LenientJson>>> + use<>, Failure> {
        let params = WatchParams {
            label_selector: query.labels.clone(),
            field_selector: query.fields.clone(),
            ..WatchParams::default().timeout(WATCH_SECONDS)
        };
        let request = query.request().watch(&params, version);
        let request = request.map_err(|error| Failure::new(attempt, error))?;
        self.in_time(attempt, self.client.request_events(request))
            .await
    }

    /// `attempt` completes the words "cannot …".
    pub async fn send<T: DeserializeOwned>(
        &self,
        attempt: &str,
        request: Result<http::Request<Vec<u8>>, impl ToString>,
    ) -> Result<T, Failure> {
        let request = request.map_err(|error| Failure::new(attempt, error))?;
        let exchange = async {
            let response = self.client.send(request.map(Into::into)).await?;
            self.note_clock(response.headers());
            Ok((
                response.status(),
                response.into_body().collect_bytes().await?,
            ))
        };
        let (code, body) = self.in_time(attempt, exchange).await?;
        if code.is_success() {
            return serde_json::from_slice(&body).map_err(|error| {
                Failure::new(attempt, format!("the answer is not the API's: {error}"))
            });
        }
        let status: Value = serde_json::from_slice(&body).unwrap_or_default();
        let reason = status["message"].as_str().unwrap_or(code.as_str());
        Err(Failure {
            code: Some(code),
            ..Failure::new(attempt, reason)
        })
    }

    async fn in_time<T>(
        &self,
        attempt: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Failure> {
        let late = format!("the API server has not answered in {:?}", self.timeout);
        tokio::time::timeout(self.timeout, request)
            .await
            .map_err(|_| Failure::new(attempt, late))?
            .map_err(|error| Failure::of_client(attempt, error))
    }

    fn note_clock(&self, headers: &http::HeaderMap) {
        let parser = jiff::fmt::rfc2822::DateTimeParser::new();
        let date = headers.get(http::header::DATE);
        if let Some(date) = date.and_then(|date| parser.parse_timestamp(date).ok()) {
            let skew = date.duration_since(Timestamp::now());
            *self.skew.lock() = if skew.abs() > CLOCK_TOLERANCE {
                skew
            } else {
                SignedDuration::ZERO
            };
        }
    }
}

pub struct Change {
    pub object: Value,
    pub exists: bool,
}
