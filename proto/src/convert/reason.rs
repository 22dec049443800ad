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
        let unknown = |field, word: &str| Invalid::new(field, format!("{word:?} is unknown"));
        let code = model::ReasonCode::parse(&reason.code);
        let code = code.ok_or_else(|| unknown("code", &reason.code))?;
        let mut figures = reason.figures.into_iter();
        figures.try_fold(Self::new(code, reason.message), |reason, figure| {
            let measure = model::Measure::parse(&figure.measure);
            let measure = measure.ok_or_else(|| unknown("figures", &figure.measure))?;
            Ok(reason.with(measure, figure.resource, figure.amount))
        })
    }
}
