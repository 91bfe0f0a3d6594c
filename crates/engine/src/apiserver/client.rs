//! The node's client of the API server, which no credential plugin can block.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::{Request, StatusCode};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use parking_lot::Mutex;
use tokio::time::timeout;
use tower::BoxError;

use super::plugin::{Credential, Plugin};
use super::route;

/// Below the ten seconds that `doctor` allows, so that it can name the plugin.
const PLUGIN_WAIT: Duration = Duration::from_secs(8);

#[derive(Debug, thiserror::Error)]
#[error("{0} has not answered in {1:?}")]
pub struct PluginIsLate(String, Duration);

/// A new client each time, because a client keeps the certificate that it was built with and the kubelet's rotates.
/// If a credential plugin is slow this fails, but its run goes on, and a later call gets the result.
pub async fn kube_client(kubeconfig: &Path) -> Result<Client> {
    node_client(kubeconfig, PLUGIN_WAIT).await
}

pub async fn node_client(kubeconfig: &Path, plugin_wait: Duration) -> Result<Client> {
    let build = async {
        let mut config = route::load(
            Kubeconfig::read_from(kubeconfig)?,
            &KubeConfigOptions::default(),
        )
        .await?;
        let auth = &mut config.auth_info;
        let runs_a_program = auth
            .auth_provider
            .as_ref()
            .is_some_and(|it| it.config.contains_key("cmd-path"));
        ensure!(
            !runs_a_program,
            "an auth-provider's cmd-path is not supported: use an exec plugin"
        );
        // As in client-go, any other credential wins.
        let others = [
            &auth.token_file,
            &auth.username,
            &auth.client_certificate,
            &auth.client_certificate_data,
        ];
        let has_other = auth.token.is_some()
            || others
                .iter()
                .any(|it| it.as_ref().is_some_and(|it| !it.is_empty()));
        let Some(exec) = auth.exec.take().filter(|_| !has_other) else {
            return route::client(config);
        };
        let plugin = Plugin::shared(exec);
        let late = |_| PluginIsLate(plugin.name(), plugin_wait);
        timeout(plugin_wait, plugin.credential())
            .await
            .map_err(late)??;
        Ok(with_plugin(config, plugin))
    };
    build
        .await
        .with_context(|| format!("kubeconfig {}", kubeconfig.display()))
}

/// The kubelet's way to the API server, with a service account's token in place of its credentials.
pub async fn with_token(kubeconfig: &Path, token_file: &Path) -> Result<Client> {
    let mut config = route::load(
        Kubeconfig::read_from(kubeconfig)?,
        &KubeConfigOptions::default(),
    )
    .await?;
    config.auth_info = kube::config::AuthInfo {
        token_file: Some(token_file.display().to_string()),
        ..<_>::default()
    };
    route::client(config)
}

/// Each request goes through a client that has the plugin's current credential.
pub fn with_plugin(config: Config, plugin: Arc<Plugin>) -> Client {
    let namespace = config.default_namespace.clone();
    let renewing = Arc::new(Renewing {
        config,
        plugin,
        current: Mutex::default(),
    });
    Client::new(
        tower::service_fn(move |request| renewing.clone().send(request)),
        namespace,
    )
}

struct Renewing {
    config: Config,
    plugin: Arc<Plugin>,
    current: Mutex<Option<(Arc<Credential>, Client)>>,
}

impl Renewing {
    async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<http::Response<Body>, BoxError> {
        let credential = self.plugin.credential().await?;
        let response = self.client_with(&credential)?.send(request).await;
        // A certificate may be refused in the handshake, with no status.
        let has_certificate = credential.auth.client_certificate_data.is_some();
        if response.as_ref().map_or(has_certificate, |response| {
            response.status() == StatusCode::UNAUTHORIZED
        }) {
            self.plugin.discard(&credential);
        }
        Ok(response?)
    }

    fn client_with(&self, credential: &Arc<Credential>) -> Result<Client> {
        let mut current = self.current.lock();
        if let Some((_, client)) = current
            .as_ref()
            .filter(|(used, _)| Arc::ptr_eq(used, credential))
        {
            return Ok(client.clone());
        }
        let mut config = self.config.clone();
        let given = credential.auth.clone();
        let auth = &mut config.auth_info;
        auth.token = given.token;
        auth.client_certificate_data = given.client_certificate_data;
        auth.client_key_data = given.client_key_data;
        let client = route::client(config).inspect_err(|_| self.plugin.discard(credential))?;
        *current = Some((credential.clone(), client.clone()));
        Ok(client)
    }
}
