//! Reasons and their figures.

use sluice_model as model;

use crate::{Invalid, v1};

impl From<&model::Reason> for v1::Reason {
    fn from(reason: &model::Reason) -> Self {
        let figures = reason.figures().iter().map(|figure| v1::Figure {
            measure: figure.measure.as_str().to_owned(),
            resource: figure.resource.as_str().to_owned(),
            amount: figure.amount,
        });
        Self {
            code: reason.code.as_str().to_owned(),
            message: reason.message().to_owned(),
            figures: figures.collect(),
        }
    }
}

impl TryFrom<v1::Reason> for model::Reason {
    type Error = Invalid;

    fn try_from(reason: v1::Reason) -> Result<Self, Invalid> {
        Ok(reason.read_or(model::ReasonCode::Unsupported))
    }
}

impl v1::Reason {
    /// A code that this version does not know moves into the message, and `nearest` stands in.
    pub(super) fn read_or(self, nearest: model::ReasonCode) -> model::Reason {
        let mut reason = match model::ReasonCode::parse(&self.code) {
            Some(code) => model::Reason::new(code, self.message),
            None => model::Reason::new(nearest, format!("{}: {}", self.code, self.message)),
        };
        for figure in self.figures {
            if let Some(measure) = model::Measure::parse(&figure.measure) {
                reason = reason.with(measure, figure.resource.as_str(), figure.amount);
            }
        }
        reason
    }
}
