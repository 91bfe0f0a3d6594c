//! Putting the proxy on nodes, keeping it alive there, and taking it off again.

pub mod doctor;
mod files;
mod health;
pub mod install;
mod kubelet;
pub mod rollout;
pub mod service;
mod systemctl;

pub async fn kube_client(kubeconfig: &std::path::Path) -> anyhow::Result<kube::Client> {
    let config = kube::config::Kubeconfig::read_from(kubeconfig)?;
    Ok(kube::Config::from_custom_kubeconfig(config, &Default::default()).await?.try_into()?)
}
