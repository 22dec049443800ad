//! A TaskResourceGroup, with its defaults, and what makes one invalid.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use kube::{ResourceExt, api::DynamicObject};
use serde::{Deserialize, Serialize};
use sluice_model::Time;
use sluice_workloads::created_at;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    objects::{DEFAULT_WAIT, Id, Partners, Task, Tasks, seconds},
    status::{Phase, Status},
};

/// By name.
pub(super) type Groups = BTreeMap<String, Arc<Group>>;

pub(super) const PROTOCOL: &str = "kuscia.secretflow/interconn-protocol-type";
const SELF_AS_INITIATOR: &str = "kuscia.secretflow/self-cluster-as-initiator";
const DEFAULT_RETRY_INTERVAL: Duration = Duration::from_secs(30);
const DEFAULT_LIFETIME: Duration = Duration::from_secs(300);
const LONGEST_NAME: usize = 253;
const LONGEST_NAMESPACE: usize = 63;
const NAME_DIGITS: usize = 12;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    pub(super) initiator: String,
    pub(super) min_reserved_members: usize,
    resource_reserved_seconds: Option<i64>,
    retry_interval_seconds: Option<i64>,
    lifecycle_seconds: Option<i64>,
    pub(super) parties: Vec<Party>,
    pub(super) out_of_controlled_parties: Vec<Party>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Party {
    #[serde(rename = "domainID")]
    pub(super) domain: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) min_reserved_pods: Option<i64>,
    pub(super) pods: Vec<PodName>,
    pub(super) task_resource_name: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct PodName {
    pub(super) name: String,
}

#[derive(Clone, Debug)]
pub(super) struct Group {
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) version: String,
    pub(super) created_at: Time,
    pub(super) protocol: Option<String>,
    pub(super) spec: Spec,
    pub(super) status: Status,
    unreadable: Option<String>,
    self_as_initiator: Option<bool>,
    is_deleted: bool,
}

/// A party that has a TaskResource in this cluster.
pub(super) struct Member<'a> {
    pub(super) party: &'a Party,
    pub(super) id: Id,
    pub(super) is_remote: bool,
}

impl Member<'_> {
    /// Those that run here.
    pub(super) fn pods(&self) -> impl Iterator<Item = Id> {
        let pods = self.party.pods.iter().filter(|_| !self.is_remote);
        pods.map(|pod| (self.party.domain.clone(), pod.name.clone()))
    }
}

/// These go into the paths of requests.
fn is_name(text: &str) -> bool {
    let is_legal = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_label =
        |it: &str| !it.is_empty() && it.chars().all(is_legal) && it.trim_matches('-') == it;
    text.len() <= LONGEST_NAME && text.split('.').all(is_label)
}

impl Party {
    fn fault(&self) -> Option<&'static str> {
        let (domain, task) = (&self.domain, &self.task_resource_name);
        if !is_name(domain) || domain.contains('.') || domain.len() > LONGEST_NAMESPACE {
            Some("domainID must be the name of a namespace")
        } else if !task.is_empty() && !is_name(task) {
            Some("taskResourceName must be a lower-case DNS name, or be left out")
        } else if !self.pods.iter().all(|pod| is_name(&pod.name)) {
            Some("pods must each have the name of a pod")
        } else {
            None
        }
    }
}

impl Group {
    pub(super) fn of(group: &DynamicObject) -> Self {
        let spec = Spec::deserialize(&group.data["spec"]);
        Self {
            name: group.name_any(),
            uid: group.uid().unwrap_or_default(),
            version: group.resource_version().unwrap_or_default(),
            created_at: created_at(&group.metadata),
            protocol: group.labels().get(PROTOCOL).cloned(),
            unreadable: spec.as_ref().err().map(ToString::to_string),
            spec: spec.unwrap_or_default(),
            status: Status::deserialize(&group.data["status"]).unwrap_or_default(),
            self_as_initiator: (group.annotations().get(SELF_AS_INITIATOR))
                .and_then(|it| it.parse().ok()),
            is_deleted: group.metadata.deletion_timestamp.is_some(),
        }
    }

    pub(super) fn wait(&self) -> Duration {
        seconds(self.spec.resource_reserved_seconds).unwrap_or(DEFAULT_WAIT)
    }

    pub(super) fn retry_interval(&self) -> Duration {
        seconds(self.spec.retry_interval_seconds).unwrap_or(DEFAULT_RETRY_INTERVAL)
    }

    pub(super) fn lifetime(&self) -> Duration {
        seconds(self.spec.lifecycle_seconds).unwrap_or(DEFAULT_LIFETIME)
    }

    pub(super) fn has_expired(&self, now: Time) -> bool {
        // A creation time is rounded down to the second.
        self.created_at + self.lifetime() + Duration::from_secs(1) <= now
    }

    /// Whether nothing is left to do for it.
    pub(super) fn is_settled(&self) -> bool {
        let is_final = matches!(self.status.phase, Phase::Reserved | Phase::Failed);
        self.is_deleted || (is_final && self.status.completion_time.is_some())
    }

    pub(super) fn is_judged_here(&self, partners: &Partners) -> bool {
        let initiator = &self.spec.initiator;
        let is_among = |parties: &[Party]| parties.iter().any(|it| it.domain == *initiator);
        self.self_as_initiator.unwrap_or_else(|| {
            !partners.contains_key(initiator)
                && (is_among(&self.spec.parties) || !is_among(&self.spec.out_of_controlled_parties))
        })
    }

    /// Each with its field, its place there, and whether it is remote.
    fn parties(
        &self,
        partners: &Partners,
    ) -> impl Iterator<Item = (&'static str, usize, Member<'_>)> {
        let lists = [
            ("parties", &self.spec.parties, false),
            (
                "outOfControlledParties",
                &self.spec.out_of_controlled_parties,
                true,
            ),
        ];
        lists
            .into_iter()
            .flat_map(move |(field, parties, is_remote)| {
                parties.iter().enumerate().map(move |(index, party)| {
                    let member = Member {
                        party,
                        id: (party.domain.clone(), party.task_resource_name.clone()),
                        is_remote: is_remote || partners.contains_key(&party.domain),
                    };
                    (field, index, member)
                })
            })
    }

    /// Only the cluster that judges a group keeps TaskResources for its remote parties.
    pub(super) fn members(&self, partners: &Partners) -> Vec<Member<'_>> {
        let is_judge = self.is_judged_here(partners);
        let all = self.parties(partners).map(|(_, _, member)| member);
        all.filter(|it| is_judge || !it.is_remote)
            .filter(|it| it.party.fault().is_none() && !it.id.1.is_empty())
            .collect()
    }

    /// One of that name which was not made for this group is left alone.
    pub(super) fn task<'a>(&self, member: &Member, tasks: &'a Tasks) -> Option<&'a Task> {
        let task = tasks.get(&member.id)?;
        (task.group_uid.as_ref() == Some(&self.uid)).then_some(task)
    }

    pub(super) fn validate(&self, partners: &Partners) -> Result<(), String> {
        let (quorum, count) = (
            self.spec.min_reserved_members,
            self.parties(partners).count(),
        );
        if let Some(error) = &self.unreadable {
            return Err(format!("spec cannot be read: {error}"));
        } else if self.spec.initiator.is_empty() {
            return Err("spec.initiator must name the domain that judges the group".into());
        } else if count == 0 {
            return Err("spec.parties must list at least one party".into());
        } else if !(1..=count).contains(&quorum) {
            return Err(format!(
                "spec.minReservedMembers is {quorum}, but must be from 1 to {count}, the number of parties"
            ));
        }
        let (mut tasks, mut pods) = (HashSet::new(), HashSet::new());
        for (field, index, member) in self.parties(partners) {
            let fault = if let Some(fault) = member.party.fault() {
                fault
            } else if !member.is_remote && member.party.pods.is_empty() {
                "pods must name at least one pod"
            } else if !member.id.1.is_empty() && !tasks.insert(member.id.clone()) {
                "taskResourceName must differ from that of every other party in its domain"
            } else if !member.pods().all(|pod| pods.insert(pod)) {
                "pods must not name a pod that the group lists already"
            } else {
                continue;
            };
            return Err(format!("spec.{field}[{index}].{fault}"));
        }
        Ok(())
    }

    /// Its spec with every TaskResource named, if any was not. The names are the same each time,
    /// since applying the manifest again removes them.
    pub(super) fn with_names(&self) -> Option<Spec> {
        let is_unnamed = |party: &Party| party.task_resource_name.is_empty();
        let mut all = self
            .spec
            .parties
            .iter()
            .chain(&self.spec.out_of_controlled_parties);
        let mut spec = all.any(is_unnamed).then(|| self.spec.clone())?;
        let stem = &self.name[..self
            .name
            .floor_char_boundary(LONGEST_NAME - NAME_DIGITS - 1)];
        let stem = stem.trim_end_matches('.');
        let all = spec
            .parties
            .iter_mut()
            .chain(&mut spec.out_of_controlled_parties);
        for (party, index) in all.zip(0..).filter(|(party, _)| is_unnamed(party)) {
            let digits = xxh3_64_with_seed(self.uid.as_bytes(), index) >> (64 - 4 * NAME_DIGITS);
            party.task_resource_name = format!("{stem}-{digits:0NAME_DIGITS$x}");
        }
        Some(spec)
    }
}
