//! Which namespaces have opted in, to which queues, and who else claims their work.

use k8s_openapi::api::{
    admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration},
    core::v1::Namespace,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
    core::{GroupVersionKind, Selector, SelectorExt},
};
use sluice_proto::v1::GetQueueRequest;
use sluice_workloads::keys::{MANAGED, QUEUE};

use super::finding::{Check, Finding, Findings, MOST_NAMED};
use crate::{client::Client, cluster::Cluster, show::words::few};

/// Words in the names of other queueing systems' webhooks.
const RIVALS: [&str; 7] = [
    "kueue",
    "volcano",
    "yunikorn",
    "fluxqueue",
    "fluence",
    "koordinator",
    "kai-",
];

pub(super) async fn check(cluster: &Cluster) -> Findings {
    let check = Check::Namespaces;
    let labelled = cluster.list::<Namespace>(ListParams::default().labels(MANAGED));
    let (labelled, managed, queues) =
        tokio::try_join!(labelled, cluster.managed(), queues(cluster))?;
    let mut faults = Vec::new();
    if managed.is_empty() {
        let fix = format!("Run `kubectl label namespace NAME {MANAGED}=true`.");
        faults.push(check.warning("no namespace has opted in", fix));
    }
    for namespace in &labelled {
        let (name, value) = (namespace.name_any(), namespace.labels().get(MANAGED));
        if let Some(value) = value.filter(|it| !matches!(it.as_str(), "true" | "false")) {
            faults.push(check.warning(
                format!("{name} has {MANAGED}={value}, which does not opt in"),
                format!("Run `kubectl label namespace {name} {MANAGED}=true --overwrite`."),
            ));
        }
    }
    for namespace in &managed {
        let queue = namespace.labels().get(QUEUE).map_or("", String::as_str);
        let is_local =
            matches!(queue, "" | "default") || queues.iter().any(|it| it.name_any() == queue);
        if !is_local && !is_known_at_home(queue).await {
            let name = namespace.name_any();
            faults.push(check.failed(
                format!("{name} names the queue {queue}, which does not exist"),
                format!(
                    "Create that Queue in the home cluster, or run \
                     `kubectl label namespace {name} {QUEUE}-`."
                ),
            ));
        }
    }
    for queue in &queues {
        let (name, problem) = (queue.name_any(), queue.data["status"]["problem"].as_str());
        if let Some(problem) = problem.filter(|it| !it.is_empty()) {
            faults.push(check.warning(
                format!("the Queue {name} has a problem: {problem}"),
                "Mend the Queue that this names, with `kubectl edit queues.sluice.dev NAME`.",
            ));
        }
    }
    let names = Vec::from_iter(managed.iter().map(ResourceExt::name_any));
    Ok(check.unless(faults, format!("managed: {}", few(&names, MOST_NAMED))))
}

async fn queues(cluster: &Cluster) -> kube::Result<Vec<DynamicObject>> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("sluice.dev", "v1alpha1", "Queue"));
    let api = Api::all_with(cluster.client.clone(), &kind);
    match api.list(&ListParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
        listed => Ok(listed?.items),
    }
}

/// The Queues of a federation are in its home cluster, which may be another.
async fn is_known_at_home(queue: &str) -> bool {
    let Ok(client) = Client::from_env() else {
        return false;
    };
    let request = GetQueueRequest { name: queue.into() };
    let call = client.call(request, async |mut to, it| to.get_queue(it).await);
    call.await.is_ok()
}

pub(super) async fn rivals(cluster: &Cluster) -> Findings {
    let all = cluster.list::<MutatingWebhookConfiguration>(ListParams::default());
    let (all, managed) = tokio::try_join!(all, cluster.managed())?;
    let faults = all.iter().filter_map(|rules| rivalry(rules, &managed));
    let well = "no other known queueing system admits managed work";
    Ok(Check::Rivals.unless(faults.collect(), well))
}

fn rivalry(rules: &MutatingWebhookConfiguration, managed: &[Namespace]) -> Option<Finding> {
    let name = rules.name_any();
    let is_rival = |hook: &&MutatingWebhook| {
        let is_named = |word: &&str| name.contains(word) || hook.name.contains(word);
        RIVALS.iter().any(is_named) && sees_work(hook)
    };
    let hooks = Vec::from_iter(rules.webhooks.iter().flatten().filter(is_rival));
    let shared = (managed.iter()).filter(|it| hooks.iter().any(|hook| covers(hook, it)));
    let shared = Vec::from_iter(shared.map(ResourceExt::name_any));
    if shared.is_empty() {
        return None;
    }
    let shared = few(&shared, MOST_NAMED);
    let fix = format!(
        "Unless work should wait in both systems, add `{MANAGED} NotIn [true]` to the \
         namespaceSelector of that MutatingWebhookConfiguration."
    );
    Some(Check::Rivals.warning(format!("{name} also admits the work of {shared}"), fix))
}

fn sees_work(hook: &MutatingWebhook) -> bool {
    let has = |list: &Option<Vec<String>>, wanted: &str| {
        list.iter().flatten().any(|it| it == wanted || it == "*")
    };
    hook.rules.iter().flatten().any(|rule| {
        let names = |group, kind| has(&rule.api_groups, group) && has(&rule.resources, kind);
        names("", "pods") || names("batch", "jobs")
    })
}

fn covers(hook: &MutatingWebhook, namespace: &Namespace) -> bool {
    let selector = Selector::try_from(hook.namespace_selector.clone().unwrap_or_default());
    selector.is_ok_and(|selector| selector.matches(namespace.labels()))
}
