//! The cluster that `doctor` and `disengage` work on, found as kubectl finds it.

use std::{env, error::Error, fmt, iter, path::PathBuf, time::Duration};

use anyhow::Context;
use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
    core::v1::{Namespace, ServiceAccount},
    rbac::v1::ClusterRoleBinding,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, PostParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::de::DeserializeOwned;
use sluice_runtime::unquoted;
use sluice_workloads::keys::MANAGED;

/// The name of the MutatingWebhookConfiguration.
pub(crate) const WEBHOOK_RULES: &str = "sluice";
/// The name of the controller's ServiceAccount, of its role and of their binding.
pub(crate) const CONTROLLER: &str = "sluice-controller";

const PAGE: u32 = 500;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server lets a request last.
const READ_TIMEOUT: Duration = Duration::from_secs(70);

#[derive(clap::Args)]
pub(crate) struct Target {
    /// The cluster's kubeconfig [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use in place of the current one
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

pub(crate) struct Cluster {
    pub(crate) client: Client,
    context: String,
    server: String,
}

impl Target {
    /// Whether the user chose the cluster, rather than leaving it to `~/.kube/config`.
    pub(crate) fn is_explicit(&self) -> bool {
        let by_environment = env::var_os("KUBECONFIG").is_some_and(|it| !it.is_empty());
        self.kubeconfig.is_some() || self.context.is_some() || by_environment
    }

    /// Sends no request.
    pub(crate) async fn open(&self) -> anyhow::Result<Cluster> {
        let file = match &self.kubeconfig {
            Some(path) => Kubeconfig::read_from(path),
            None => Kubeconfig::read(),
        };
        let file = (file.map_err(unquoted)).context("cannot read the kubeconfig")?;
        let context = self.context.clone().or(file.current_context.clone());
        let options = KubeConfigOptions {
            context: context.clone(),
            ..KubeConfigOptions::default()
        };
        let config = kube::Config::from_custom_kubeconfig(file, &options).await;
        let mut config = (config.map_err(unquoted)).context("cannot use the kubeconfig")?;
        let url = &config.cluster_url;
        let (host, port) = (url.host().unwrap_or_default(), url.port_u16());
        let server = port.map_or(host.into(), |port| format!("{host}:{port}"));
        if matches!(host, "127.0.0.1" | "localhost" | "[::1]") {
            config.proxy_url = None;
        }
        anyhow::ensure!(
            config.proxy_url.is_none(),
            "{server} cannot be reached through a proxy: unset HTTPS_PROXY, and the kubeconfig's \
             proxy-url"
        );
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.read_timeout = Some(READ_TIMEOUT);
        let client = Client::try_from(config).map_err(unquoted);
        Ok(Cluster {
            client: client.context("cannot use the kubeconfig's credentials")?,
            context: context.unwrap_or_default(),
            server,
        })
    }
}

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the cluster at {} (context {})",
            self.server, self.context
        )
    }
}

/// A Kubernetes object whose kind is known when compiling.
pub(crate) trait Object:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + fmt::Debug
{
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + fmt::Debug> Object for K {}

impl Cluster {
    pub(crate) fn api<K: Object>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    /// Visits the objects of all namespaces, holding one page at a time.
    pub(crate) async fn each<K: Object>(
        &self,
        params: ListParams,
        mut visit: impl FnMut(K),
    ) -> kube::Result<()> {
        let (api, mut params) = (self.api::<K>(), params.limit(PAGE));
        loop {
            let page = api.list(&params).await?;
            page.items.into_iter().for_each(&mut visit);
            params.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    pub(crate) async fn list<K: Object>(&self, params: ListParams) -> kube::Result<Vec<K>> {
        let mut all = Vec::new();
        self.each(params, |object| all.push(object)).await?;
        Ok(all)
    }

    /// Sluice's own namespace, if it is installed.
    pub(crate) async fn home(&self) -> kube::Result<Option<String>> {
        let binding = self.api::<ClusterRoleBinding>().get_opt(CONTROLLER).await?;
        let mut subjects = binding.and_then(|it| it.subjects).into_iter().flatten();
        if let Some(subject) = subjects.find(|subject| subject.name == CONTROLLER) {
            return Ok(subject.namespace);
        }
        let named = ListParams::default().fields(&format!("metadata.name={CONTROLLER}"));
        let accounts = self.list::<ServiceAccount>(named).await?;
        Ok(accounts.first().and_then(ResourceExt::namespace))
    }

    /// The namespaces whose work the webhook claims.
    pub(crate) async fn managed(&self) -> kube::Result<Vec<Namespace>> {
        let opted_in = ListParams::default().labels(&format!("{MANAGED}=true"));
        let mut namespaces = self.list::<Namespace>(opted_in).await?;
        let home = self.home().await?;
        namespaces.retain(|it| {
            let is_exempt = it.name_any() == "kube-system" || it.metadata.name == home;
            !is_exempt && it.metadata.deletion_timestamp.is_none()
        });
        Ok(namespaces)
    }

    /// Whether a ServiceAccount has a right.
    pub(crate) async fn allows(
        &self,
        namespace: &str,
        account: &str,
        right: ResourceAttributes,
    ) -> kube::Result<bool> {
        let review = SubjectAccessReview {
            spec: SubjectAccessReviewSpec {
                user: Some(format!("system:serviceaccount:{namespace}:{account}")),
                groups: Some(vec![
                    "system:authenticated".into(),
                    "system:serviceaccounts".into(),
                    format!("system:serviceaccounts:{namespace}"),
                ]),
                resource_attributes: Some(right),
                ..SubjectAccessReviewSpec::default()
            },
            ..SubjectAccessReview::default()
        };
        let review = self.api().create(&PostParams::default(), &review).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}

/// The API server's own words, or else the root cause.
pub(crate) fn explain(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        // What a credential plugin printed may hold a token.
        kube::Error::Auth(_) => "the kubeconfig's credentials cannot be had".into(),
        _ => {
            let causes = iter::successors(Some(error as &dyn Error), |&it| it.source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        }
    }
}
