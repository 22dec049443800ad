//! The enums of the public API.

use sluice_model as model;

use crate::v1;

enumeration!(
    model::State,
    v1::JobState,
    [
        New, Pending, Dispatched, Assumed, Running, Succeeded, Failed, Cancelled
    ]
);

enumeration!(
    model::SubmitStatus,
    v1::SubmitStatus,
    [New, Submit, Error, Cancel]
);
