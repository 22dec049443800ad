//! Turns Kubernetes objects into the model.

pub mod keys;
