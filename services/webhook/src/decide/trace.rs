//! The annotation that ties a workload to its trace.

use kube::ResourceExt;
use sluice_model::Trace;
use sluice_workloads::keys::TRACE;

use super::{Edits, Facts, Kind, Request, kind::owner, pod::is_exempt};
use crate::Config;

impl Request<'_> {
    /// Whether it creates a workload whose trace begins here.
    pub(crate) fn opens_trace(&self, config: &Config) -> bool {
        let is_workload = || match self.kind {
            Kind::Suspendable(_) => true,
            Kind::Pod => {
                !matches!(
                    owner(self.object).and_then(|it| Kind::of(&it.api_version, &it.kind, config)),
                    Some(Kind::Suspendable(_))
                ) && !is_exempt(self, config)
            }
            Kind::CronJob | Kind::Replicated | Kind::DaemonSet => false,
        };
        // The controller creates only trial pods, and jobs that were traced at their submission.
        self.old.is_none()
            && !self.is_from(&config.controller_user)
            && is_workload()
            && !self.declines_trace()
    }

    /// Its user's, or ours if the API server is asking again.
    pub(crate) fn written_trace(&self) -> Option<Trace> {
        Trace::parse(self.object.annotations().get(TRACE)?)
    }

    /// Whether its user's own trace is not sampled.
    fn declines_trace(&self) -> bool {
        let written = self.object.annotations().get(TRACE);
        let ids = written.and_then(|text| text.strip_suffix("-00"));
        ids.is_some_and(|ids| Trace::parse(&format!("{ids}-01")).is_some())
    }
}

/// A valid trace is never changed, so deciding twice and applying a manifest again both keep it.
pub(super) fn stamp(request: &Request, facts: &Facts, edits: &mut Edits) {
    let trace = match request.old {
        _ if !request.kind.is_queued() => None,
        Some(old) => old.annotations().get(TRACE).cloned(),
        None if request.written_trace().is_some() => None,
        None => facts.trace.map(|trace| trace.to_string()),
    };
    if let Some(trace) = trace {
        edits.annotate(request.object, TRACE, Some(&trace));
    }
}
