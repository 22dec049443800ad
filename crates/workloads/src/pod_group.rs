//! Other schedulers' PodGroups. Each dialect is read into one [`PodGroup`], and has its status
//! written from one [`GroupProgress`].

mod godel;
pub mod kuscia;
mod plugins;
#[cfg(test)]
mod tests;
mod volcano;

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta};
use serde_json::{Value, json};
use sluice_model::{NodeSelector, QueueName, Reason, ReasonCode, Resources, Topology};

use crate::{
    json::{as_text, count, items, word},
    quantity::{round_up, thousandths},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dialect {
    Volcano,
    Plugins,
    /// scheduler-plugins, before it moved to `x-k8s.io`.
    OldPlugins,
    Godel,
    /// Its kind is TaskResource.
    Kuscia,
}

impl Dialect {
    pub const ALL: [Self; 5] = [
        Self::Volcano,
        Self::Plugins,
        Self::OldPlugins,
        Self::Godel,
        Self::Kuscia,
    ];

    pub fn kind(self) -> &'static str {
        match self {
            Self::Kuscia => "TaskResource",
            _ => "PodGroup",
        }
    }

    pub fn object_kind(self) -> crate::ObjectKind {
        let plural = if self == Self::Kuscia {
            "taskresources"
        } else {
            "podgroups"
        };
        crate::ObjectKind::new(self.api_version(), self.kind(), plural)
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::Volcano => "scheduling.volcano.sh/v1beta1",
            Self::Plugins => "scheduling.x-k8s.io/v1alpha1",
            Self::OldPlugins => "scheduling.sigs.k8s.io/v1alpha1",
            Self::Godel => crate::godel::SCHEDULING_API,
            Self::Kuscia => kuscia::API_VERSION,
        }
    }

    /// The `schedulerName` of its own scheduler.
    pub fn scheduler(self) -> &'static str {
        match self {
            Self::Volcano => "volcano",
            Self::Plugins | Self::OldPlugins => "scheduler-plugins-scheduler",
            Self::Godel => "godel-scheduler",
            Self::Kuscia => "kuscia-scheduler",
        }
    }

    /// The annotations or labels by which a pod names its group.
    pub fn links(self) -> &'static [&'static str] {
        match self {
            Self::Volcano => &[
                "scheduling.k8s.io/group-name",
                "scheduling.volcano.sh/group-name",
            ],
            Self::Plugins => &["scheduling.x-k8s.io/pod-group"],
            Self::OldPlugins => &[
                "pod-group.scheduling.sigs.k8s.io",
                "pod-group.scheduling.sigs.k8s.io/name",
            ],
            Self::Godel => &["godel.bytedance.com/pod-group-name"],
            // Its link counts even when empty, and so is read apart.
            Self::Kuscia => &[],
        }
    }

    /// Never fails: what cannot be honoured becomes the group's `refusal`.
    pub fn read(self, spec: &Value) -> PodGroup {
        let mut group = PodGroup {
            minimum: count(&spec["minMember"]).max(1),
            priority_class: word(&spec["priorityClassName"]).map(Into::into),
            ..PodGroup::default()
        };
        let outcome =
            read_min_resources(&spec["minResources"], &mut group.min_resources).and(match self {
                Self::Volcano => volcano::read(spec, &mut group),
                Self::Plugins | Self::OldPlugins => plugins::read(spec, &mut group),
                Self::Godel => godel::read(spec, &mut group),
                Self::Kuscia => kuscia::read(spec, &mut group),
            });
        let refuse = |why| Reason::new(ReasonCode::Unsupported, format!("its PodGroup's {why}"));
        group.refusal = outcome.err().map(refuse);
        group
    }

    /// What a status, which outlives any controller, says of the group's past.
    pub fn past(self, status: &Value) -> Past {
        let counted = ["running", "succeeded", "failed"].map(|field| count(&status[field]));
        let mut conditions = items(&status["conditions"]).iter();
        let was_scheduled =
            conditions.any(|it| it["type"] == "Scheduled" && it["status"] == "True");
        match phase(status) {
            "Schedulable" if self == Self::Kuscia => Past::Ran,
            _ if self == Self::Kuscia => Past::Fresh,
            "Timeout" => Past::TimedOut,
            "Scheduled" | "Running" | "Unknown" | "Completed" | "Finished" | "Failed" => Past::Ran,
            _ if was_scheduled || counted != [0; 3] => Past::Ran,
            _ => Past::Fresh,
        }
    }

    /// The fields of `old` that must change, if any. `now` is in RFC 3339.
    pub fn status(self, progress: &GroupProgress, old: &Value, now: &str) -> Option<Value> {
        let mut status = match self {
            Self::Volcano => volcano::status(progress, old, now),
            Self::Plugins | Self::OldPlugins => plugins::status(self, progress, old, now),
            Self::Godel => godel::status(progress, old, now),
            Self::Kuscia => return kuscia::status(progress, old, now),
        };
        // Its last counts stay when its pods are cleared away.
        if progress.pods() > 0 || !matches!(phase(&status), "Completed" | "Finished" | "Failed") {
            status["running"] = progress.running.into();
            status["succeeded"] = progress.succeeded.into();
            status["failed"] = progress.failed.into();
        }
        let fields = status.as_object_mut()?;
        fields.retain(|name, new| *new != old[name] && !(*new == 0 && old[name].is_null()));
        (!fields.is_empty()).then_some(status)
    }
}

/// How a pod names its PodGroup.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    pub dialect: Dialect,
    pub name: String,
    /// Its part in Volcano's `minTaskMember`.
    pub task: Option<String>,
    /// The group's size, in the oldest form of scheduler-plugins, which has no object.
    pub minimum: Option<u32>,
    /// That of its TaskResource.
    pub uid: Option<String>,
}

impl Link {
    fn to(dialect: Dialect, name: &str) -> Self {
        Self {
            dialect,
            // No object has a longer name.
            name: name[..name.floor_char_boundary(254)].replace(char::is_control, " "),
            task: None,
            minimum: None,
            uid: None,
        }
    }

    pub fn read(meta: &ObjectMeta) -> Option<Self> {
        if let Some(link) = kuscia::link(meta) {
            return Some(link);
        }
        let get = |key: &str| {
            let mut places = meta.annotations.iter().chain(&meta.labels);
            places.find_map(|place| place.get(key).filter(|value| !value.is_empty()))
        };
        Dialect::ALL.into_iter().find_map(|dialect| {
            let name = dialect.links().iter().find_map(|key| get(key))?;
            let minimum = get(plugins::MIN_AVAILABLE).filter(|_| dialect == Dialect::OldPlugins);
            Some(Self {
                task: get(volcano::TASK).cloned(),
                minimum: minimum.and_then(|text| text.parse().ok()),
                ..Self::to(dialect, name)
            })
        })
    }
}

/// What a PodGroup asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodGroup {
    pub minimum: u32,
    /// How many of the minimum must be of each task.
    pub tasks: BTreeMap<String, u32>,
    pub min_resources: Resources,
    pub queue: Option<QueueName>,
    /// What the `potential-victims` of others call it.
    pub application: Option<String>,
    pub priority_class: Option<String>,
    /// For each try, once it is placed.
    pub start_timeout: Option<Duration>,
    /// From its creation. If it has not started by then, it never does.
    pub expiry: Option<Duration>,
    pub topology: Topology,
    pub nodes: Option<NodeSelector>,
    pub refusal: Option<Reason>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Past {
    #[default]
    Fresh,
    /// One of its pods has been placed.
    Ran,
    TimedOut,
}

/// Where a group stands.
#[derive(Clone, Debug, Default)]
pub struct GroupProgress {
    pub past: Past,
    pub admitted: bool,
    /// It has room for its minimum, and awaits a quorum.
    pub holding: bool,
    /// Why it waits.
    pub reason: Option<Reason>,
    pub minimum: u32,
    pub waiting: u32,
    /// On a node, but not yet running.
    pub starting: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
}

impl GroupProgress {
    fn active(&self) -> u32 {
        self.waiting + self.starting + self.running
    }

    fn scheduled(&self) -> u32 {
        self.starting + self.running + self.succeeded + self.failed
    }

    fn pods(&self) -> u32 {
        self.waiting + self.scheduled()
    }
}

/// Whether more nodes would end a wait.
pub fn is_short_of_nodes(code: ReasonCode) -> bool {
    use ReasonCode::{PodConstraints, Reserved, Resources, Unsatisfiable};
    matches!(code, Resources | Reserved | PodConstraints | Unsatisfiable)
}

fn read_min_resources(amounts: &Value, min_resources: &mut Resources) -> Result<(), String> {
    for (written, amount) in amounts.as_object().into_iter().flatten() {
        let Some(name) = node_resource(written) else {
            continue;
        };
        let amount = thousandths(&Quantity(as_text(amount)));
        let bad = || format!("minResources.{written} must be a quantity, such as \"2\" or \"4Gi\"");
        let amount = round_up(name, amount.ok_or_else(bad)?);
        let name = crate::plain_name(name);
        min_resources.set(name.as_str().into(), amount.max(min_resources.get(&name)));
    }
    Ok(())
}

/// Operators write a ResourceQuota's names, of which only requests take room on a node.
fn node_resource(written: &str) -> Option<&str> {
    let name = written.strip_prefix("requests.").unwrap_or(written);
    let is_extended = name.contains('/')
        && !(name.starts_with("limits.") || name.starts_with("count/"))
        && !name.contains(".storage.k8s.io/");
    let is_native = matches!(name, "cpu" | "memory" | "ephemeral-storage");
    (is_native || is_extended || name.starts_with("hugepages-")).then_some(name)
}

fn phase(status: &Value) -> &str {
    status["phase"].as_str().unwrap_or_default()
}

fn timeout(spec: &Value) -> Option<Duration> {
    let seconds = count(&spec["scheduleTimeoutSeconds"]);
    (seconds > 0).then(|| Duration::from_secs(seconds.into()))
}

/// A status with this phase, which notes when the group first left `Pending`.
fn with_start_time(phase: &str, old: &Value, now: &str) -> Value {
    match phase != "Pending" && old["scheduleStartTime"].is_null() {
        true => json!({"phase": phase, "scheduleStartTime": now}),
        false => json!({"phase": phase}),
    }
}
