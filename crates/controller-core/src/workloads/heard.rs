//! What the queue has said of one workload's job, for the objects that repeat it.

use std::sync::Arc;

use sluice_model::{Ending, JobSpec, NodeName, Progress, Reason, Report, State, WorkloadKind};

#[derive(Debug, Default)]
pub struct Heard {
    /// Absent until the queue has spoken on this stream.
    pub progress: Option<Progress>,
    /// Why it waits.
    pub reason: Option<Reason>,
    /// What it asked for at its largest, since that shrinks as its pods end.
    pub asked: Option<Arc<JobSpec>>,
    /// The nodes that it was given, also at its largest.
    pub nodes: Vec<NodeName>,
    /// How a Job or pod ended, for one that the queue closed before this stream.
    pub ended: Option<State>,
}

fn has_started(progress: &Progress) -> bool {
    progress.state == State::Running || progress.state.is_finished()
}

impl Heard {
    pub(super) fn hear(&mut self, progress: Progress) {
        if progress.state == State::Assumed || progress.state.is_finished() {
            self.reason = None;
        }
        if !has_started(&progress) || progress.nodes.len() >= self.nodes.len() {
            self.nodes.clone_from(&progress.nodes);
        }
        self.progress = Some(progress);
    }

    /// Takes in the workload's newest report.
    pub(super) fn reflect(&mut self, report: &Report) {
        let is_smaller = (self.asked.iter()).any(|asked| report.spec.pods() < asked.pods());
        let is_under_way = self.progress.iter().any(has_started) || report.spec.pods() == 0;
        if report.ending.is_none() && !(is_smaller && is_under_way) {
            self.asked = Some(report.spec.clone());
        }
        self.ended = match &report.ending {
            // A group's result is the queue's to work out.
            _ if report.key.kind == WorkloadKind::Group => None,
            Some(Ending::Succeeded) => Some(State::Succeeded),
            Some(Ending::Failed(_)) => Some(State::Failed),
            Some(Ending::Deleted | Ending::Vanished) | None => None,
        };
    }
}
