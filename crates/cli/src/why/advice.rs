//! What a job's owner can do next.

use sluice_model::{ReasonCode as Code, State};
use sluice_proto::v1::{ExplainJobResponse, Job};

use crate::show::record::state;

/// Commands name the job by its id, which needs no namespace and no quoting.
pub(super) fn next(job: &Job, response: &ExplainJobResponse) -> Option<String> {
    let (id, state) = (job.id, state(job.state)?);
    let code = job.reason.as_ref().and_then(|it| Code::parse(&it.code));
    let is_party = code == Some(Code::Quorum) || job.joint_id != 0;
    Some(match state {
        _ if response.cluster_unreachable => format!(
            "The cluster {} cannot be reached, so this is as it was last seen.{} `sluice get pools` shows when it is back.",
            job.cluster,
            if response.cancelling {
                " It will be cancelled then."
            } else {
                ""
            },
        ),
        _ if response.cancelling => "It is being cancelled.".into(),
        State::Assumed if code == Some(Code::Quorum) => {
            "It starts if enough parties hold in time. Ask `sluice why` of those that lag.".into()
        }
        State::New | State::Pending | State::Dispatched if is_party => format!(
            "{} It is a party to a joint reservation, which fails if too few find room within its lifetime.",
            waiting(job, code)
        ),
        State::New | State::Pending | State::Dispatched => waiting(job, code),
        State::Assumed if code == Some(Code::SlurmPaused) => "Mend what Slurm names, or ask the site's administrator. It is tried again until Slurm takes it.".into(),
State::Assumed if code == Some(Code::SlurmFull) => "Wait. It is submitted in its turn, as its account's other jobs end.".into(),
        State::Assumed if code == Some(Code::SlurmPending) => {
 "Wait. Sluice has given it its turn, and it starts when Slurm allows.".into()
}
State::Assumed => {
"Its pods are being created and bound. Nothing needs doing. If this lasts, `sluice doctor` checks the controller's rights.".into()
}
        State::Running => format!("`sluice logs {id} -f` follows its output."),
        State::Succeeded => format!("`sluice logs {id}` prints its output."),
        State::Failed => failed(job, code),
        State::Cancelled => return None,
    })
}

fn waiting(job: &Job, code: Option<Code>) -> String {
    let (id, namespace, queue) = (job.id, &job.namespace, &job.queue);
    let anew = format!("`sluice cancel {id}`, and submit it again");
    let Some(code) = code else {
        return format!("Wait. `sluice get job {id} -w` follows it.");
    };
    match code {
        Code::Resources | Code::Behind | Code::Reserved if job.time_limit.is_none() => {
            "Wait. A job with a time limit (sluice.dev/duration) can start sooner, in a gap.".into()
        }
        Code::Resources | Code::Behind => {
            "Wait, or ask for less, or for a shorter time. `sluice get nodes` shows what is free."
                .into()
        }
        Code::Reserved => {
            "Wait, or ask for a time short enough to end before the room is wanted.".into()
        }
        Code::Quota => format!("Wait. `sluice describe queue {queue}` shows its usage and limit."),
        Code::Held => format!("`sluice release {id}` lets it join the queue."),
        Code::NoMatcher => "Ask an operator to start a matcher.".into(),
        Code::Suspended => "Set the Job's spec.suspend to false.".into(),
        Code::MembersMissing => "Create the rest of its pods, or correct its size.".into(),
        Code::SchedulingGate => "Wait for the gate's owner to lift it.".into(),
        Code::Dependency => "Wait, or ask `sluice why` of the job that it comes after.".into(),
        Code::DependencyCycle => format!("Break the cycle in sluice.dev/after: {anew}."),
        Code::QueuePaused => "Ask an operator to `sluice resume` the paused queue.".into(),
        Code::QueueInvalid => {
            "Ask an operator to correct that Queue, with `kubectl edit queues.sluice.dev NAME`. The job keeps its place, and need not be submitted again.".into()
        }
        Code::UnknownQueue => {
            format!("Ask an operator to create or mend the queue, or choose another from `sluice get queues`: {anew}.")
        }
        Code::QueueForbidden => format!(
            "Name a queue that lists the namespace {namespace} in its spec.namespaces, or one below that, in sluice.dev/queue: {anew}. `kubectl get queues.sluice.dev -o yaml` shows the lists, to which an operator can add."
        ),
        Code::OverLimit => {
            format!("Ask for less than `sluice describe queue {queue}` allows: {anew}.")
        }
        Code::UnknownPool => format!("Choose one from `sluice get pools`: {anew}."),
        Code::Unsatisfiable => {
            format!("It waits until nodes change. To fit those in `sluice get nodes`, {anew}.")
        }
        Code::PoolClosed => {
 "It keeps its place in line until Slurm takes jobs again. If `sinfo` shows the partition as up, mend or cancel any jobs that `sluice get jobs` shows as SlurmPaused.".into()
}
Code::PodConstraints => "Wait, or loosen its affinity, spread or host ports.".into(),
        Code::InvalidKey | Code::Unsupported | Code::PodsRefused | Code::SlurmRefused => {
            format!("Correct its manifest: {anew}.")
        }
        Code::ResourceQuota => {
            format!("It starts once the ResourceQuota has room for all that it needs, so wait for other pods to end, or have the quota raised. `kubectl describe quota -n {namespace}` shows what is in use.")
        }
        Code::BrokenGang => format!(
            "Wait. It lost pods that could not be replaced, and will start again as a whole where all of it fits. `sluice describe {id}` shows each attempt."
        ),
        Code::ClaimNotReady | Code::ObjectMissing => {
            format!(
                "Create what it names in the namespace {namespace}, or wait until that is ready."
            )
        }
        Code::StartTimeout | Code::ShapeChanged | Code::NodeLost => {
            format!("It will be tried again. `sluice describe {id}` shows each attempt.")
        }
        _ => format!("Wait. `sluice get job {id} -w` follows it."),
    }
}

fn failed(job: &Job, code: Option<Code>) -> String {
    let (id, namespace) = (job.id, &job.namespace);
    match code {
        Some(Code::TimeLimit) => "Submit it again with a longer sluice.dev/duration.".into(),
        Some(Code::OutOfMemory) => "Submit it again with more memory.".into(),
        Some(Code::ImagePullFailed) => "Check the image's name and its pull secrets.".into(),
        Some(Code::DependencyFailed) => "Ask `sluice why` of the job that it came after.".into(),
        Some(Code::BrokenGang) => {
            "It lost pods that could not be replaced, and could not be restarted. Submit it again."
                .into()
        }
        Some(Code::Unauthorized) => {
            format!("Ask for the right to create pods in {namespace}, and submit it again.")
        }
        _ if job.start_time.is_some() => {
            format!("`sluice logs {id}` prints its output, and `sluice describe {id}` its history.")
        }
        _ => format!("`sluice describe {id}` shows its history."),
    }
}
