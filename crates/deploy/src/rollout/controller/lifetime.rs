//! Lets the chart's controller outlive the manifests that brought it, until no node has the proxy.
//!
//! A rollback, a prune and an uninstall all delete its Deployment, and none of them waits for the nodes. So the
//! controller makes its ClusterRole a second owner of its ReplicaSet, which the garbage collector then keeps. The chart
//! tells Helm, Argo CD and Flux to keep the account and the roles. At the end the ClusterRole is made their owner too,
//! and deleting it takes everything along.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use kube::api::Patch;
use kube::core::NamespaceResourceScope;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::declaration;
use crate::rollout::cluster::Cluster;
use engine::apiserver::unless_gone;

const CLUSTER_WIDE: &str = "cri-janitor-rollout";
const NAMESPACED: &str = "rollout";
/// Objects that are replaced are back within this time, and a namespace that is deleted has taken this pod along.
const MISSING_FOR: Duration = Duration::from_secs(10);

pub struct Lifetime {
    cluster: Cluster,
    replica_set: String,
    own_account: Option<String>,
    stage: Stage,
    is_secured: bool,
}

#[derive(PartialEq)]
enum Stage {
    Declared,
    MissingSince(Instant),
    Withdrawn,
    Over,
}

impl Lifetime {
    pub fn new(cluster: &Cluster, replica_set: String, own_account: Option<String>) -> Self {
        Self {
            cluster: cluster.clone(),
            replica_set,
            own_account,
            stage: Stage::Declared,
            is_secured: false,
        }
    }

    /// For each reconcile in which the proxy is declared.
    pub async fn secure(&mut self) -> Result<()> {
        self.stage = Stage::Declared;
        if !self.is_secured {
            let owner = self.owner().await?;
            adopt(self.api::<ReplicaSet>(), &self.replica_set, &owner).await?;
            self.is_secured = true;
        }
        Ok(())
    }

    /// For each reconcile in which it is not. A ConfigMap that is lost by itself asks for nothing.
    pub async fn is_withdrawn(&mut self) -> Result<bool> {
        match self.stage {
            Stage::Declared => self.stage = Stage::MissingSince(Instant::now()),
            Stage::MissingSince(since) if since.elapsed() > MISSING_FOR => {
                self.ensure_undeployed().await?;
                self.stage = Stage::Withdrawn;
            }
            _ => {}
        }
        Ok(self.stage == Stage::Withdrawn)
    }

    pub fn is_over(&self) -> bool {
        self.stage == Stage::Over
    }

    pub async fn end(&mut self) -> Result<()> {
        let owner = self.owner().await?;
        let bindings = Api::<ClusterRoleBinding>::all(self.cluster.client.clone());
        adopt(bindings, CLUSTER_WIDE, &owner).await?;
        adopt(self.api::<Role>(), NAMESPACED, &owner).await?;
        adopt(self.api::<RoleBinding>(), NAMESPACED, &owner).await?;
        if let Some(account) = &self.own_account {
            adopt(self.api::<ServiceAccount>(), account, &owner).await?;
        }
        self.cluster.store().remove().await?;
        // The chart may have been installed again meanwhile.
        self.ensure_undeployed().await?;
        unless_gone(
            self.cluster_roles()
                .delete(CLUSTER_WIDE, &Default::default())
                .await,
        )?;
        self.stage = Stage::Over;
        Ok(())
    }

    async fn ensure_undeployed(&self) -> Result<()> {
        let name = self.replica_set.rsplit_once('-');
        let (name, _hash) = name.context("the ReplicaSet is not named after a Deployment")?;
        let deployment = self.api::<Deployment>().get_opt(name).await;
        let deployment = deployment.context("cannot read the controller's Deployment")?;
        ensure!(
            deployment.is_none_or(|it| it.metadata.deletion_timestamp.is_some()),
            "ConfigMap {} is missing; apply the chart again",
            declaration::NAME
        );
        Ok(())
    }

    async fn owner(&self) -> Result<Value> {
        let role = self.cluster_roles().get(CLUSTER_WIDE).await;
        let role = role.context("cannot read the controller's ClusterRole")?;
        Ok(json!(role.owner_ref(&())))
    }

    fn cluster_roles(&self) -> Api<ClusterRole> {
        Api::all(self.cluster.client.clone())
    }

    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.cluster.client.clone(), &self.cluster.namespace)
    }
}

async fn adopt<K>(api: Api<K>, name: &str, owner: &Value) -> Result<()>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
{
    let patch = Patch::Strategic(json!({"metadata": {"ownerReferences": [owner]}}));
    let patched = api.patch(name, &Default::default(), &patch).await;
    (patched.map(drop)).with_context(|| format!("cannot add an owner to {} {name}", K::kind(&())))
}
