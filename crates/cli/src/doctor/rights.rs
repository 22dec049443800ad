//! Whether each service's account may do all that the chart of this version grants.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{
    api::{
        authorization::v1::ResourceAttributes,
        rbac::v1::{ClusterRole, PolicyRule},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;

use super::finding::{Check, Findings, MOST_NAMED, REINSTALL};
use crate::{
    cluster::{CONTROLLER, Cluster},
    show::words::few,
};

const REVIEWS_AT_ONCE: usize = 8;
/// Stands for Sluice's own namespace in the chart's files.
const HOME: &str = "sluice-system";

struct Grant {
    account: &'static str,
    role: &'static str,
    manifests: &'static str,
}

macro_rules! grant {
    ($account:literal, $file:literal) => {
        Grant {
            account: concat!("sluice-", $account),
            role: concat!("sluice-", $file),
            manifests: include_str!(concat!(
                "../../../../deploy/helm/sluice/files/rbac/",
                $file,
                ".yaml"
            )),
        }
    };
}

const REQUIRED: [Grant; 2] = [
    grant!("controller", "controller"),
    grant!("webhook", "webhook"),
];
/// Each is checked where its ClusterRole is installed.
const OPTIONAL: [Grant; 4] = [
    grant!("controller", "controller-slurm"),
    grant!("controller", "controller-kuscia"),
    grant!("training", "training"),
    grant!("training", "training-gangs"),
];

pub(super) async fn check(cluster: &Cluster) -> Findings {
    let Some(home) = cluster.home().await? else {
        let message = format!("there is no ServiceAccount {CONTROLLER}");
        return Ok(vec![Check::Rights.failed(message, REINSTALL)]);
    };
    let mut grants = Vec::from(REQUIRED);
    for grant in OPTIONAL {
        let role = cluster.api::<ClusterRole>().get_opt(grant.role).await?;
        grants.extend(role.map(|_| grant));
    }
    let (mut faults, mut total) = (Vec::new(), 0);
    for grant in grants {
        let rights = grant.rights(&home);
        total += rights.len();
        let lack = async |right: ResourceAttributes| {
            let words = in_words(&right);
            let allowed = cluster.allows(&home, grant.account, right).await;
            allowed.map(|allowed| (!allowed).then_some(words))
        };
        let reviews = stream::iter(rights).map(lack).buffered(REVIEWS_AT_ONCE);
        let lacks: Vec<_> = reviews.try_collect().await?;
        let lacks = Vec::from_iter(lacks.into_iter().flatten());
        if !lacks.is_empty() {
            let Grant { account, role, .. } = grant;
            let lacks = few(&lacks, MOST_NAMED).replace(',', ", ");
            faults.push(Check::Rights.failed(
                format!("{home}/{account} may not {lacks}"),
                format!("Restore the role {role} and its binding. {REINSTALL}"),
            ));
        }
    }
    let well = format!("the accounts in {home} have all {total}");
    Ok(Check::Rights.unless(faults, well))
}

/// A Role or ClusterRole, or else an object with no rules.
#[derive(Deserialize)]
struct Role {
    metadata: ObjectMeta,
    #[serde(default)]
    rules: Vec<PolicyRule>,
}

impl Grant {
    fn rights(&self, home: &str) -> Vec<ResourceAttributes> {
        let roles = serde_saphyr::from_multiple::<Role>(self.manifests).unwrap_or_default();
        let mut rights = Vec::new();
        for role in roles {
            let namespace = role.metadata.namespace.map(|it| it.replace(HOME, home));
            for rule in &role.rules {
                rights.extend(expand(rule).map(|right| ResourceAttributes {
                    namespace: namespace.clone(),
                    ..right
                }));
            }
        }
        rights
    }
}

fn expand(rule: &PolicyRule) -> impl Iterator<Item = ResourceAttributes> {
    let groups = rule.api_groups.iter().flatten();
    let kinds = groups.flat_map(|group| rule.resources.iter().flatten().map(move |it| (group, it)));
    kinds.flat_map(move |(group, path)| {
        rule.verbs.iter().map(move |verb| {
            let mut parts = path.split('/').map(str::to_owned);
            ResourceAttributes {
                group: Some(group.clone()),
                resource: parts.next(),
                subresource: parts.next(),
                verb: Some(verb.clone()),
                name: rule.resource_names.iter().flatten().next().cloned(),
                ..ResourceAttributes::default()
            }
        })
    })
}

/// Such as `create pods/binding`.
fn in_words(right: &ResourceAttributes) -> String {
    let part = |before, part: &Option<String>| match part.as_deref() {
        None | Some("") => String::new(),
        Some(part) => format!("{before}{part}"),
    };
    let parts = [
        part("", &right.verb),
        part(" ", &right.resource),
        part(".", &right.group),
        part("/", &right.subresource),
    ];
    parts.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_role_of_the_chart_is_read() {
        for grant in REQUIRED.iter().chain(&OPTIONAL) {
            assert!(grant.manifests.contains(&format!("name: {}\n", grant.role)));
            let rights = grant.rights("elsewhere");
            assert!(!rights.is_empty(), "{}", grant.role);
            assert!(
                rights
                    .iter()
                    .all(|it| it.namespace.as_deref() != Some(HOME))
            );
        }
    }
}
