//! What an object's labels and annotations ask for.

use std::sync::{Arc, LazyLock};

use k8s_openapi::{
    api::scheduling::v1::PriorityClass, apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use sluice_model::{Reason, ReasonCode, Time};

use crate::{
    PreemptionTerms, created_at,
    godel::{PlaceholderTerms, Qos},
    keys::{self, Keys},
    text,
};

const LONGEST_SUBMITTER: usize = 512;

/// An object's keys, or what is wrong with them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Asks {
    pub keys: Keys,
    pub preemption: PreemptionTerms,
    /// Whether a deleted pod's room is kept for another.
    pub placeholder: PlaceholderTerms,
    /// With the creation time of the object that says so.
    pub submitter: Option<(String, Time)>,
    /// A PriorityClass's value.
    pub priority: Option<i32>,
    pub bad: Option<Reason>,
}

impl Asks {
    /// Shared, since most objects ask for nothing.
    pub fn none() -> Arc<Self> {
        static NONE: LazyLock<Arc<Asks>> = LazyLock::new(Arc::default);
        NONE.clone()
    }

    pub fn of(meta: &ObjectMeta) -> Arc<Self> {
        let mut marks = meta.annotations.iter();
        Self::read(meta, marks.find_map(|marks| marks.get(keys::SUBMITTER)))
    }

    /// The webhook does not stamp templates, so a submitter there is not believed.
    pub fn of_template(meta: &ObjectMeta) -> Arc<Self> {
        Self::read(meta, None)
    }

    fn read(meta: &ObjectMeta, submitter: Option<&String>) -> Arc<Self> {
        let (preemption, mut problems) = PreemptionTerms::read(meta);
        let (placeholder, more) = PlaceholderTerms::read(meta);
        problems.extend(more.into_iter().chain(Qos::read(meta).1));
        let keys = Keys::read(meta).unwrap_or_else(|bad| {
            problems.extend(bad.iter().map(ToString::to_string));
            Keys::default()
        });
        let bad = || Reason::new(ReasonCode::InvalidKey, problems.join("; "));
        let asks = Self {
            keys,
            preemption,
            placeholder,
            submitter: submitter
                .filter(|it| it.len() <= LONGEST_SUBMITTER && !it.contains(char::is_control))
                .map(|it| (it.clone(), created_at(meta))),
            priority: None,
            bad: (!problems.is_empty()).then(bad),
        };
        match asks == Self::default() {
            true => Self::none(),
            false => Arc::new(asks),
        }
    }

    /// A class speaks only of preemption.
    pub fn of_class(class: &PriorityClass) -> Arc<Self> {
        let (terms, problems) = PreemptionTerms::read(&class.metadata);
        let name: &str = text(&class.metadata.name);
        let bad = || format!("on the PriorityClass {name}, {}", problems.join("; "));
        Arc::new(Self {
            priority: Some(class.value),
            preemption: terms.with_policy(class.preemption_policy.as_deref() == Some("Never")),
            bad: (!problems.is_empty()).then(|| Reason::new(ReasonCode::InvalidKey, bad())),
            ..Self::default()
        })
    }

    /// Fills whatever is unset from `outer`.
    pub fn or(self: &Arc<Self>, outer: &Arc<Self>) -> Arc<Self> {
        if **outer == Self::default() || self == outer {
            return self.clone();
        }
        if **self == Self::default() {
            return outer.clone();
        }
        Arc::new(Self {
            keys: self.keys.clone().or(&outer.keys),
            preemption: self.preemption.clone().or(&outer.preemption),
            placeholder: self.placeholder.or(outer.placeholder),
            submitter: self.submitter.clone().or_else(|| outer.submitter.clone()),
            priority: self.priority.or(outer.priority),
            bad: self.bad.clone().or_else(|| outer.bad.clone()),
        })
    }
}
