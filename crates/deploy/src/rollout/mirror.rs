//! A local copy of some API objects, kept by kube's watcher.
//!
//! kube's own store would hold whole Nodes, and would show this process's writes only once the watch brings them back.
//! A plan made in between would fill the batch a second time.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::stream::{self, BoxStream, StreamExt};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use engine::apiserver::{brief, is_refusal};

/// Under the client's read timeout, which would end a quiet watch with an error.
const WATCH_SECONDS: u32 = 50;
const PAGE_SIZE: u32 = 100;

pub struct Mirror<K: Resource, T> {
    api: Api<K>,
    config: watcher::Config,
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    /// By name, with the resource version.
    items: BTreeMap<String, (u64, T)>,
    /// The names that the list under way has brought. None once it is complete.
    listed: Option<BTreeSet<String>>,
    failures: u32,
    error: Option<Outage>,
}

/// Why a mirror is out of date.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Outage {
    message: String,
    /// Trying again will not help.
    pub is_refusal: bool,
}

impl<K, T> Mirror<K, T>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: From<K> + PartialEq,
{
    pub fn new(api: Api<K>, config: watcher::Config) -> Self {
        let config = config.timeout(WATCH_SECONDS).page_size(PAGE_SIZE);
        Self {
            events: watcher(api.clone(), config.clone()).boxed(),
            api,
            config,
            items: BTreeMap::new(),
            listed: Some(BTreeSet::new()),
            failures: 0,
            error: None,
        }
    }

    pub fn named(api: Api<K>, name: &str) -> Self {
        let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
        Self::new(api, config)
    }

    /// False while the first list is under way.
    pub fn is_current(&self) -> Result<bool> {
        match &self.error {
            Some(outage) => Err(outage.clone().into()),
            None => Ok(self.listed.is_none()),
        }
    }

    /// Sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &T)> {
        self.items.iter().map(|(name, (_, item))| (name, item))
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.items.get(name).map(|(_, item)| item)
    }

    pub fn version_of(&self, name: &str) -> Option<u64> {
        self.items.get(name).map(|(version, _)| *version)
    }

    /// Takes an object from the watch or from the reply to a write, unless it is out of date. Returns whether it
    /// differs in anything that is kept.
    pub fn put(&mut self, object: K) -> bool {
        let name = object.name_any();
        let version = version(&object);
        if self.version_of(&name) > Some(version) {
            return false;
        }
        let item = T::from(object);
        let is_new = self.get(&name) != Some(&item);
        self.items.insert(name, (version, item));
        is_new
    }

    /// Returns when something has changed. It can be cancelled.
    pub async fn changed(&mut self) {
        loop {
            let is_changed = match self.events.next().await {
                Some(Ok(event)) => self.apply(event),
                Some(Err(error)) => self.restart(error),
                None => self.restart(watcher::Error::NoResourceVersion),
            };
            if is_changed {
                return;
            }
        }
    }

    fn apply(&mut self, event: Event<K>) -> bool {
        match event {
            Event::Init => {
                self.listed = Some(BTreeSet::new());
                false
            }
            Event::InitApply(object) => {
                self.listed
                    .get_or_insert_default()
                    .insert(object.name_any());
                self.items.remove(&object.name_any());
                self.put(object);
                false
            }
            Event::InitDone => {
                let listed = self.listed.take().unwrap_or_default();
                self.items.retain(|name, _| listed.contains(name));
                self.error = None;
                true
            }
            Event::Apply(object) => {
                self.failures = 0;
                self.put(object)
            }
            Event::Delete(object) => {
                let name = object.name_any();
                self.version_of(&name) <= Some(version(&object))
                    && self.items.remove(&name).is_some()
            }
        }
    }

    /// A watcher that recovers by itself does not say so, and nothing may be decided on a stale copy. So it lists again.
    fn restart(&mut self, error: watcher::Error) -> bool {
        let cause = match error {
            watcher::Error::InitialListFailed(cause)
            | watcher::Error::WatchStartFailed(cause)
            | watcher::Error::WatchFailed(cause) => anyhow!(cause),
            other => anyhow!(other),
        };
        self.error = Some(Outage {
            is_refusal: cause.downcast_ref().is_some_and(is_refusal),
            message: format!("cannot watch {}: {}", K::plural(&()), brief(&cause)),
        });
        let pause = Duration::from_secs(1 << self.failures.min(4));
        self.failures += 1;
        let fresh = watcher(self.api.clone(), self.config.clone());
        let later = async move {
            tokio::time::sleep(pause).await;
            fresh
        };
        self.events = stream::once(later).flatten().boxed();
        true
    }
}

/// The versions of one kind of object rise with each write.
fn version(object: &impl ResourceExt) -> u64 {
    let version = object.resource_version().and_then(|text| text.parse().ok());
    version.unwrap_or_default()
}
