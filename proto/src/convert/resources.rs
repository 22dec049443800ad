//! Amounts of resources.

use sluice_model as model;

use crate::{Invalid, internal};

impl From<&model::Resources> for internal::Resources {
    fn from(resources: &model::Resources) -> Self {
        let amounts = resources
            .iter()
            .map(|(name, amount)| (name.as_str().to_owned(), amount));
        Self {
            amounts: amounts.collect(),
        }
    }
}

impl TryFrom<internal::Resources> for model::Resources {
    type Error = Invalid;

    fn try_from(resources: internal::Resources) -> Result<Self, Invalid> {
        Ok(resources.amounts.into_iter().collect())
    }
}
