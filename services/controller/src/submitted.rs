//! Jobs that are submitted through the API: trying their manifests, and creating their objects.
//!
//! Both [`Preparer`] and [`Creator`] get their objects from `render`, so what is tried is what
//! is made. Manifests hold `env` values, so none of this is ever logged.

mod checks;
mod create;

mod endpoint;
mod guess;
mod prepare;
mod refusal;
mod render;
mod scrub;
#[cfg(test)]
mod tests;

pub(crate) use self::create::Creator;
pub use self::prepare::{Inquiry, Preparer};
