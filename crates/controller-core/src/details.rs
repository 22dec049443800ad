//! Values that an adapter keeps on a pod, a Job or a group, whose types only that adapter knows.

use std::{
    any::Any,
    fmt::Debug,
    hash::{Hash, Hasher},
    sync::Arc,
};

use k8s_openapi::{
    api::core::v1::{PodSpec, PodStatus},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use sluice_model::Interner;

/// Picks out what an adapter needs of a pod, since pods are not kept whole. A template has no status.
pub type PodReader = fn(&ObjectMeta, &PodSpec, Option<&PodStatus>) -> Option<Detail>;
/// The same, for a Job or another object that can be suspended.
pub type JobReader = fn(&ObjectMeta) -> Option<Detail>;

trait Erased: Any + Debug + Send + Sync {
    fn equals(&self, other: &dyn Any) -> bool;
    fn feed(&self, hasher: &mut dyn Hasher);
}

impl<T: Any + Debug + Eq + Hash + Send + Sync> Erased for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }

    fn feed(&self, mut hasher: &mut dyn Hasher) {
        self.hash(&mut hasher);
    }
}

/// One such value.
#[derive(Clone, Debug)]
pub struct Detail(Arc<dyn Erased>);

impl Detail {
    pub fn new(value: impl Any + Debug + Eq + Hash + Send + Sync) -> Self {
        Self(Arc::new(value))
    }

    /// Absent if it is of another type.
    pub fn get<T: Any>(&self) -> Option<&T> {
        (&*self.0 as &dyn Any).downcast_ref()
    }
}

impl PartialEq for Detail {
    fn eq(&self, other: &Self) -> bool {
        (*self.0).equals(&*other.0 as &dyn Any)
    }
}

impl Eq for Detail {}

impl Hash for Detail {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (*self.0).feed(hasher);
    }
}

/// All that adapters keep of one object. Most objects have none, and then it costs one word.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details(Option<Arc<Vec<Detail>>>);

impl Details {
    pub fn get<T: Any>(&self) -> Option<&T> {
        self.0.as_ref()?.iter().find_map(Detail::get)
    }

    pub(crate) fn share(&mut self, interner: &mut Interner<Vec<Detail>>) {
        if let Some(all) = &mut self.0 {
            *all = interner.share(all);
        }
    }
}

impl FromIterator<Detail> for Details {
    fn from_iter<I: IntoIterator<Item = Detail>>(details: I) -> Self {
        let all = Vec::from_iter(details);
        Self((!all.is_empty()).then(|| Arc::new(all)))
    }
}
