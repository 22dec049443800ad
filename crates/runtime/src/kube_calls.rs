//! Helpers for calls to the API server.

use std::{error::Error, iter::successors};

use kube::api::{DeleteParams, Preconditions};

/// An error with its causes, which kube's own display leaves out or repeats.
pub fn explain(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return status.message.clone();
    }
    let causes = successors(Some(error as &dyn Error), |&error| error.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

/// A deletion that cannot touch another object of the same name.
pub fn deletion_of(uid: &str) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions {
        uid: Some(uid.into()),
        resource_version: None,
    })
}
