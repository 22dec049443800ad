//! Amounts of resources.

use sluice_model as model;

use crate::{Invalid, v1};

impl From<&model::Resources> for v1::Resources {
    fn from(resources: &model::Resources) -> Self {
        let amounts = resources
            .iter()
            .map(|(name, amount)| (name.as_str().to_owned(), amount));
        Self {
            amounts: amounts.collect(),
        }
    }
}

impl TryFrom<v1::Resources> for model::Resources {
    type Error = Invalid;

    fn try_from(resources: v1::Resources) -> Result<Self, Invalid> {
        Ok(resources.amounts.into_iter().collect())
    }
}
