//! What controllers ask for.

use std::{
    cmp::Reverse,
    fs,
    io::{self, ErrorKind},
    time::Duration,
};

use sluice_model::Trace;
use sluice_proto::internal::{KeptPod, Launch, ResolvedPod, SubmitRequest};
use tokio::sync::watch;
use tonic::Status;

use super::{Ledger, now};
use crate::{
    options::{SCRIPT, SCRIPT_FILE},
    record::{Member, Rank, Record},
    telemetry,
};

fn storage_failed(error: io::Error) -> Status {
    Status::unavailable(format!("the bridge cannot write its directory: {error}"))
}

impl Ledger {
    /// The launch of these pods, which joins the line if it is new.
    pub(crate) fn admit(
        &mut self,
        mut request: SubmitRequest,
        trace: Option<Trace>,
    ) -> Result<watch::Receiver<Launch>, Status> {
        let mut owners = request.pods.iter().filter_map(|p| self.owners.get(&p.uid));
        let mut name = owners.next().cloned().unwrap_or_default();
        request.pods.retain(|p| !self.owners.contains_key(&p.uid));

        if !request.pods.is_empty() {
            if self.partitions.is_none() {
                return Err(Status::unavailable("Slurm has not answered yet"));
            }
            name = self.unused_name(&request.name);
            request.name.clone_from(&name);
            self.create(&request, trace).map_err(storage_failed)?;
        }
        let entry = self.launches.get(&name);
        let entry = entry.ok_or_else(|| Status::invalid_argument("pods must not be empty"))?;
        Ok(entry.shown.subscribe())
    }

    /// `wanted`, or else the first of `wanted-r2`, `wanted-r3` and so on that no launch has.
    fn unused_name(&self, wanted: &str) -> String {
        let (mut name, mut suffix) = (wanted.to_owned(), 1u64);
        while self.launches.contains_key(&name) {
            suffix += 1;
            name = format!("{wanted}-r{suffix}");
        }
        name
    }

    fn create(&mut self, request: &SubmitRequest, trace: Option<Trace>) -> io::Result<()> {
        let directory = self.store.launch_dir(&request.name)?;
        let mut partitions = self.partitions.iter().flatten();
        let partition = partitions.find(|partition| partition.name == request.partition);
        let plan = self.site.plan(request, partition, &directory);
        let member = |pod: &ResolvedPod| Member {
            uid: pod.uid.clone(),
            name: pod.name.clone(),
            grace_seconds: pod.grace_period_seconds,
            cut_short: plan.is_err(),
            ..Member::default()
        };
        let mut record = Record {
            name: request.name.clone(),
            partition: request.partition.clone(),
            namespace: request.namespace.clone(),
            members: request.pods.iter().map(member).collect(),
            trace: trace.map(|trace| trace.to_string()),
            rank: Rank {
                priority: Reverse(request.priority),
                job: request.job_id,
            },
            ..Record::default()
        };
        // First, so that the controller learns of whatever a crash leaves half written.
        for pod in &request.pods {
            self.keep(&request.namespace, pod)?;
        }
        match plan {
            Ok(plan) => {
                let settings = &self.site.runner;
                self.store
                    .write_launch(&record.name, &plan.pods, settings)?;
                fs::write(directory.join(SCRIPT_FILE), SCRIPT)?;
                (record.arguments, record.limits) = (plan.arguments, plan.limits);
            }
            Err(cause) => {
                fs::create_dir_all(&directory)?;
                tracing::info!(launch = record.name, ending = ?cause.ending, "ended");
                (record.cause, record.ended_at) = (Some(cause), Some(now()));
            }
        }
        record.save(&directory)?;
        telemetry::ended(&record);
        let states = vec![None; record.members.len()];
        self.insert(record, states);
        self.join_line(&request.name);
        Ok(())
    }

    fn keep(&mut self, namespace: &str, pod: &ResolvedPod) -> io::Result<()> {
        let text = format!("{namespace}/{}", pod.name);
        fs::write(self.kept_file(&pod.uid), text)?;
        let kept = KeptPod {
            uid: pod.uid.clone(),
            namespace: namespace.to_owned(),
            name: pod.name.clone(),
        };
        self.news.kept_pods.push(kept.clone());
        self.kept.insert(pod.uid.clone(), kept);
        Ok(())
    }

    pub(crate) fn release(&mut self, name: &str) -> Result<(), Status> {
        if !self.launches.contains_key(name) {
            return Err(Status::not_found(format!("there is no launch {name:?}")));
        }
        let released = self.amend(name, |record| record.released = true);
        released.map_err(storage_failed)
    }

    pub(crate) fn stop(&mut self, uid: &str, grace_seconds: u32) -> Result<(), Status> {
        let by = now().saturating_add(i64::from(grace_seconds) * 1000);
        let Some(name) = self.unended_launch_of(uid) else {
            return Ok(());
        };
        let ask = |record: &mut Record| {
            for member in record.members.iter_mut().filter(|m| m.uid == uid) {
                member.stop_by = Some(member.stop_by.map_or(by, |earlier| earlier.min(by)));
            }
        };
        self.amend(&name, ask).map_err(storage_failed)?;
        let grace = Duration::from_secs(grace_seconds.into());
        self.store.request_stop(uid, grace).map_err(storage_failed)
    }

    pub(crate) fn acknowledge(&mut self, name: &str) -> Result<(), Status> {
        match self.launches.get(name) {
            Some(entry) if entry.record.has_ended() => self.forget(name).map_err(storage_failed),
            Some(_) => Err(Status::failed_precondition(format!("{name} has not ended"))),
            None => Ok(()),
        }
    }

    pub(crate) fn remove(&mut self, uid: &str) -> Result<(), Status> {
        let Some(name) = self.owners.get(uid).cloned() else {
            return self.discard(uid).map_err(storage_failed);
        };
        self.stop(uid, 0)?;
        let mark = |record: &mut Record| {
            let members = record.members.iter_mut();
            members.for_each(|member| member.removed |= member.uid == uid);
        };
        let marked = self.amend(&name, mark);
        let swept = marked.and_then(|()| self.sweep(&name));
        swept.map_err(storage_failed)
    }

    /// Whether a pod may write more, or `None` if it is unknown.
    pub(crate) fn is_live(&self, uid: &str) -> Option<bool> {
        let is_kept = self.kept.contains_key(uid);
        is_kept.then(|| self.unended_launch_of(uid).is_some())
    }

    fn unended_launch_of(&self, uid: &str) -> Option<String> {
        let record = &self.launches.get(self.owners.get(uid)?)?.record;
        (!record.has_ended()).then(|| record.name.clone())
    }

    /// Carries out the removals that were waiting for a launch to end.
    pub(super) fn sweep(&mut self, name: &str) -> io::Result<()> {
        let Some(entry) = self.launches.get(name).filter(|e| e.record.has_ended()) else {
            return Ok(());
        };
        let members = &entry.record.members;
        let removed = members.iter().filter(|member| member.removed);
        let removed: Vec<_> = removed.map(|member| member.uid.clone()).collect();
        let is_empty = removed.len() == members.len();
        removed.iter().try_for_each(|uid| self.discard(uid))?;
        if is_empty { self.forget(name) } else { Ok(()) }
    }

    fn forget(&mut self, name: &str) -> io::Result<()> {
        let members = self.launches.get(name).map(|entry| &entry.record.members);
        for member in members.into_iter().flatten() {
            self.store.scrub(&member.uid)?;
        }
        self.store.remove_launch(name)?;
        if let Some(entry) = self.launches.remove(name) {
            for member in &entry.record.members {
                self.owners.remove(&member.uid);
            }
            self.strays.note_ended(name);
            self.news.launches.retain(|launch| launch.name != name);
            self.news.forgotten_launches.push(entry.record.name);
        }
        Ok(())
    }

    fn discard(&mut self, uid: &str) -> io::Result<()> {
        if !self.kept.contains_key(uid) {
            return Ok(());
        }
        self.store.remove_pod(uid)?;
        match fs::remove_file(self.kept_file(uid)) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => self.kept.remove(uid),
        };
        self.news.removed_pods.push(uid.to_owned());
        Ok(())
    }
}
