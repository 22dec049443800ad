//! Installs Sluice's accounts and admission rules into a cluster.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, WebhookClientConfig},
        authentication::v1::TokenRequest,
        core::v1::{ConfigMap, Pod, ServiceAccount},
    },
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, PostParams},
    config::{KubeConfigOptions, Kubeconfig},
    core::GroupVersionKind,
};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{directory::Directory, say, wait};

const NAMESPACE: &str = "sluice-system";
const MANIFESTS: &[&str] = &[
    include_str!("namespaces.yaml"),
    include_str!("../../../deploy/helm/sluice/files/crds/queues.yaml"),
    include_str!("../../../deploy/helm/sluice/files/rbac/roles.yaml"),
    include_str!("../../../deploy/helm/sluice/files/rbac/controller.yaml"),
    include_str!("../../../deploy/helm/sluice/files/rbac/controller-kuscia.yaml"),
    include_str!("../../../deploy/helm/sluice/files/rbac/webhook.yaml"),
    include_str!("../../../deploy/helm/sluice/files/rbac/training.yaml"),
    include_str!("../../../deploy/helm/sluice/files/rbac/training-gangs.yaml"),
];
/// Those of their own projects serve as well, so these never replace them.
const FOREIGN_CRDS: [&str; 3] = [
    include_str!("../../../deploy/helm/sluice/files/crds/fluxjobs.yaml"),
    include_str!("../../../deploy/helm/sluice/files/crds/pytorchjobs.yaml"),
    include_str!("../../../deploy/helm/sluice/files/crds/tfjobs.yaml"),
];
const USER_ACCOUNT: &str = include_str!("user.yaml");
const WEBHOOK_RULES: &str = include_str!("../../../deploy/helm/sluice/files/webhook-rules.yaml");

/// Asked for, though a cluster may grant less.
const TOKEN_LIFE: Duration = Duration::from_secs(365 * 24 * 3600);
const TOKEN_RENEWAL: Duration = Duration::from_secs(1800);

/// Ample time for the API server to notice a new webhook.
const RULES_IN_FORCE: Duration = Duration::from_secs(3);

/// A cluster, as its administrator sees it.
#[derive(Clone)]
pub(crate) struct Cluster {
    pub(crate) client: Client,
    pub(crate) kubeconfig: PathBuf,
    /// If so, no proxy that the environment names can reach it.
    pub(crate) on_loopback: bool,
    /// The kubeconfig's current `cluster` and `user`.
    server: Value,
    user: Value,
}

impl Cluster {
    /// Reads only this file, whatever the environment names. It sends no request.
    pub(crate) async fn open(kubeconfig: &Path) -> Result<Self> {
        let kubeconfig = std::path::absolute(kubeconfig)?;
        let file = Kubeconfig::read_from(&kubeconfig).map_err(sluice_runtime::unquoted)?;
        let document = serde_json::to_value(&file)?;
        let entry = |kind: &str, name: &Value| {
            let mut entries = document[format!("{kind}s")]
                .as_array()
                .into_iter()
                .flatten();
            let found = entries.find(|entry| entry["name"] == *name);
            found.map_or(Value::Null, |entry| entry[kind].clone())
        };
        let context = entry("context", &document["current-context"]);
        let options = KubeConfigOptions::default();
        let mut config = kube::Config::from_custom_kubeconfig(file, &options).await?;
        let on_loopback = matches!(config.cluster_url.host(), Some("127.0.0.1" | "localhost"));
        if on_loopback {
            config.proxy_url = None;
        }
        Ok(Self {
            client: config.try_into()?,
            kubeconfig,
            on_loopback,
            server: entry("cluster", &context["cluster"]),
            user: entry("user", &context["user"]),
        })
    }

    /// Fails at once on a cluster that was given but cannot be used.
    pub(crate) async fn check(&self) -> Result<()> {
        let (api, name) = (self.webhooks(), webhook_rules()?.name_any());
        let installed = timeout(Duration::from_secs(15), api.get_opt(&name)).await;
        let installed = installed.context("the cluster does not answer")??;
        let hooks = installed
            .and_then(|rules| rules.webhooks)
            .unwrap_or_default();
        ensure!(
            hooks
                .iter()
                .all(|hook| hook.client_config.service.is_none()),
            "Sluice is installed in that cluster already (MutatingWebhookConfiguration {name})"
        );
        Ok(())
    }

    pub(crate) async fn until_serving(&self) -> Result<()> {
        wait::until("kube-apiserver", async || {
            let request = http::Request::get("/readyz").body(Vec::new())?;
            Ok(self.client.request_text(request).await.map(drop)?)
        })
        .await
    }

    /// Applies the Helm chart's plain manifests, with the webhook at `admission`.
    pub(crate) async fn install(&self, admission: SocketAddr, authority: &str) -> Result<()> {
        for manifests in MANIFESTS {
            self.apply(manifests).await?;
        }
        for crd in FOREIGN_CRDS {
            self.offer_crd(crd).await?;
        }
        let mut rules = webhook_rules()?;
        for hook in rules.webhooks.iter_mut().flatten() {
            hook.client_config = WebhookClientConfig {
                url: Some(format!("https://{admission}/admit")),
                ca_bundle: Some(ByteString(authority.into())),
                service: None,
            };
        }
        let (api, name) = (self.webhooks(), rules.name_any());
        let applied = api
            .patch(&name, &apply_params(), &Patch::Apply(rules))
            .await;
        applied.map(drop).context("cannot register the webhook")
    }

    /// Applies a CRD, unless somebody else has installed or edited one of that name.
    async fn offer_crd(&self, manifest: &str) -> Result<()> {
        let ours: DynamicObject = serde_json::from_value(serde_saphyr::from_str(manifest)?)?;
        let kind = GroupVersionKind::try_from(ours.types.as_ref().context("no kind")?)?;
        let resource = ApiResource::from_gvk(&kind);
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &resource);
        let present = api.get_opt(&ours.name_any()).await?;
        let mut writers = present.iter().flat_map(ResourceExt::managed_fields);
        if writers.all(|it| it.subresource.is_some() || it.manager == apply_params().field_manager)
        {
            self.apply(manifest).await?;
        }
        Ok(())
    }

    /// A cluster that outlives the stack would otherwise refuse all work in managed namespaces.
    pub(crate) async fn withdraw_webhook(&self) -> Result<()> {
        let (api, name) = (self.webhooks(), webhook_rules()?.name_any());
        let params = DeleteParams::default();
        let removal = async {
            timeout(Duration::from_secs(5), api.delete_opt(&name, &params)).await??;
            anyhow::Ok(())
        };
        let advice = || format!("delete the MutatingWebhookConfiguration {name} yourself");
        removal.await.with_context(advice)
    }

    fn webhooks(&self) -> Api<MutatingWebhookConfiguration> {
        Api::all(self.client.clone())
    }

    pub(crate) async fn apply(&self, manifests: &str) -> Result<()> {
        for object in serde_saphyr::from_multiple::<Value>(manifests)? {
            let object: DynamicObject = serde_json::from_value(object)?;
            let kind = GroupVersionKind::try_from(object.types.as_ref().context("no kind")?)?;
            let (client, resource) = (self.client.clone(), ApiResource::from_gvk(&kind));
            let api: Api<DynamicObject> = match object.namespace() {
                Some(namespace) => Api::namespaced_with(client, &namespace, &resource),
                None => Api::all_with(client, &resource),
            };
            let name = object.name_any();
            let applied = api
                .patch(&name, &apply_params(), &Patch::Apply(object))
                .await;
            applied.with_context(|| format!("cannot apply the {} {name}", kind.kind))?;
        }
        Ok(())
    }

    /// Writes a kubeconfig that has only the rights of one of Sluice's ServiceAccounts.
    pub(crate) async fn account(&self, directory: &Directory, name: &str) -> Result<PathBuf> {
        let token = directory.write(&format!("{name}.token"), self.token(name).await?)?;
        write_kubeconfig(directory, name, &self.server, json!({ "tokenFile": token }))
    }

    /// Runs for ever. Clients reread their token files by themselves.
    pub(crate) async fn renew(&self, directory: &Directory, accounts: &[&str]) {
        loop {
            sleep(TOKEN_RENEWAL).await;
            for name in accounts {
                if let Err(error) = self.account(directory, name).await {
                    say!("cannot renew a token: {error:#}");
                }
            }
        }
    }

    /// A token for the CLI. A user who signs in some other way gets a ServiceAccount's.
    pub(crate) async fn user_token(&self) -> Result<String> {
        if let Some(token) = self.user["token"].as_str() {
            return Ok(token.to_owned());
        }
        self.apply(USER_ACCOUNT).await?;
        self.token("sluice-user").await
    }

    async fn token(&self, account: &str) -> Result<String> {
        let spec = json!({ "audiences": [], "expirationSeconds": TOKEN_LIFE.as_secs() });
        let request: TokenRequest = serde_json::from_value(json!({ "spec": spec }))?;
        let granted = Api::<ServiceAccount>::namespaced(self.client.clone(), NAMESPACE)
            .create_token_request(account, &PostParams::default(), &request)
            .await
            .with_context(|| format!("cannot get a token for {account}"))?;
        let token = granted.status.map(|status| status.token);
        token.context("the API server gave no token")
    }

    /// Removes something that only a working kube-controller-manager puts back, and waits for it.
    pub(crate) async fn until_controllers_work(&self) -> Result<()> {
        let api = Api::<ConfigMap>::namespaced(self.client.clone(), NAMESPACE);
        let name = "kube-root-ca.crt";
        api.delete_opt(name, &DeleteParams::default()).await?;
        wait::until("kube-controller-manager", async || {
            Ok(api.get(name).await.map(drop)?)
        })
        .await
    }

    /// Waits until the API server has the webhook claim a pod, which is never stored.
    pub(crate) async fn until_admitting(&self) -> Result<()> {
        let api = Api::<Pod>::namespaced(self.client.clone(), "default");
        let pod = serde_json::from_value(json!({
            "metadata": { "generateName": "sluice-up-" },
            "spec": { "containers": [{ "name": "main", "image": "registry.k8s.io/pause:3.10" }] },
        }))?;
        let dry_run = PostParams {
            dry_run: true,
            field_manager: None,
        };
        let began = Instant::now();
        let admitted = async || {
            let scheduler = match api.create(&dry_run, &pod).await {
                Ok(pod) => pod.spec.and_then(|spec| spec.scheduler_name),
                Err(kube::Error::Api(status)) if status.is_forbidden() || status.is_invalid() => {
                    None
                }
                Err(error) => return Err(error.into()),
            };
            // A quota, a policy or an exemption can hide the claim. Once the rules are in force,
            // it is enough that the call to the webhook did not fail.
            let claimed = scheduler.as_deref() == Some("sluice");
            ensure!(
                claimed || began.elapsed() > RULES_IN_FORCE,
                "a pod was not claimed"
            );
            Ok(())
        };
        wait::until("the API server to reach the webhook on 127.0.0.1", admitted).await
    }
}

fn apply_params() -> PatchParams {
    PatchParams::apply("sluice-up").force()
}

fn webhook_rules() -> Result<MutatingWebhookConfiguration> {
    Ok(serde_json::from_value(serde_saphyr::from_str(
        WEBHOOK_RULES,
    )?)?)
}

pub(crate) fn write_kubeconfig(
    directory: &Directory,
    name: &str,
    cluster: &Value,
    user: Value,
) -> Result<PathBuf> {
    let document = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "sluice", "cluster": cluster }],
        "users": [{ "name": name, "user": user }],
        "contexts": [{ "name": "sluice", "context": { "cluster": "sluice", "user": name } }],
        "current-context": "sluice",
    });
    directory.write(&format!("{name}.kubeconfig"), format!("{document:#}\n"))
}
