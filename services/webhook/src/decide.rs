//! What to do about one request, as a pure function.
//!
//! Objects stay JSON, so fields newer than this build are never dropped. Deciding again on a
//! patched object changes nothing, since the API server may ask twice.

mod attempt_token;
mod daemon_set;
mod edits;
mod kind;
mod pod;
mod submitter;
mod suspension;
#[cfg(test)]
mod tests;
mod trace;
mod validate;
mod warn;

use std::fmt;

use json_patch::Patch;
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::core::DynamicObject;
use sluice_model::{Resources, Trace};

use self::edits::Edits;
pub(crate) use self::kind::Kind;
use crate::Config;

pub(crate) struct Request<'a> {
    pub(crate) kind: Kind,
    pub(crate) user: &'a UserInfo,
    pub(crate) object: &'a DynamicObject,
    /// Absent at creation.
    pub(crate) old: Option<&'a DynamicObject>,
}

impl Request<'_> {
    /// The claims that [`Facts::claims_are_bound`] must speak for.
    pub(crate) fn volume_claims(&self) -> Vec<&str> {
        match (self.kind, self.old) {
            (Kind::Pod, None) => pod::volume_claims(self.object),
            _ => Vec::new(),
        }
    }

    fn is_in(&self, group: &str) -> bool {
        self.user.groups.iter().flatten().any(|own| own == group)
    }

    fn is_from_the_exempt(&self, config: &Config) -> bool {
        config.exempt_users.iter().any(|user| self.is_from(user))
            || config.exempt_groups.iter().any(|group| self.is_in(group))
    }

    fn is_from(&self, user: &str) -> bool {
        self.user.username.as_deref() == Some(user)
    }
}

/// What the request itself does not say.
pub(crate) struct Facts {
    pub(crate) claims_are_bound: bool,
    pub(crate) largest_node: Option<Resources>,
    /// The span of this review, if it [opens a trace](Request::opens_trace) that is sampled.
    pub(crate) trace: Option<Trace>,
}

#[derive(Debug, Default)]
pub(crate) struct Admitted {
    pub(crate) patch: Patch,
    pub(crate) warnings: Vec<String>,
}

/// Every problem found, each beginning with the path of its field.
#[derive(Debug)]
pub(crate) struct Refusal(Vec<String>);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = self.0.split_at(self.0.len().min(20));
        f.write_str(&shown.join("\n"))?;
        match rest.len() {
            0 => Ok(()),
            more => write!(f, "\nand {more} more"),
        }
    }
}

pub(crate) fn decide(
    request: &Request,
    facts: &Facts,
    config: &Config,
) -> Result<Admitted, Refusal> {
    let is_untouched = match request.old {
        _ if request.kind == Kind::DaemonSet => request.is_from_the_exempt(config),
        None => request.kind == Kind::Pod && pod::is_exempt(request, config),
        Some(_) => request.is_from(&config.controller_user),
    };
    let mut edits = Edits::default();
    attempt_token::guard(request, config, &mut edits);
    if is_untouched {
        return Ok(Admitted {
            patch: edits.into(),
            warnings: Vec::new(),
        });
    }

    let mut problems = validate::keys(request);
    problems.extend(validate::excesses(request));
    // The controller's pods are trials of a template, without the keys of its Job.
    if !request.is_from(&config.controller_user) {
        problems.extend(validate::contradictions(request, config));
    }
    problems.extend(validate::regrouping(request));
    if let (Kind::Pod, Some(old)) = (request.kind, request.old) {
        problems.extend(pod::tampering(request.object, old));
    }
    if !problems.is_empty() {
        return Err(Refusal(problems));
    }

    match (request.kind, request.old) {
        (Kind::Pod, None) => pod::claim(request.object, facts, &mut edits),
        (Kind::Suspendable(kind), old) => {
            suspension::suspend(kind, request.object, old, &mut edits)
        }
        (Kind::DaemonSet, _) => daemon_set::claim(request, &mut edits),
        _ => {}
    }
    submitter::stamp(request, config, &mut edits);
    trace::stamp(request, facts, &mut edits);
    Ok(Admitted {
        patch: edits.into(),
        warnings: warn::warnings(request, facts),
    })
}
