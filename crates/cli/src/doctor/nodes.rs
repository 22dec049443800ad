//! Nodes that are used last, because jobs keep failing on them.

use futures::future::join_all;
use sluice_proto::v1::{JobView, NodeInfo, PoolInfo};

use super::finding::{Check, Finding, MOST_NAMED};
use crate::{
    client::{Client, Failure},
    show::{
        record::{Moment, moment},
        words::{count, few},
    },
};

pub(super) async fn check(client: &Client, pools: &[PoolInfo]) -> Result<Vec<Finding>, Failure> {
    let mut avoided = Vec::new();
    for pool in pools.iter().filter(|pool| pool.avoided_nodes > 0) {
        let nodes = client.list_nodes(Some(&pool.name)).await?.into_iter();
        avoided.extend(nodes.filter_map(|node| Some((moment(node.avoid_end_time?)?, node))));
    }
    let (told, others) = avoided.split_at(avoided.len().min(MOST_NAMED));
    let told = told
        .iter()
        .map(|(until, node)| warning(client, node, *until));
    let mut faults = join_all(told).await;
    if !others.is_empty() {
        let names = Vec::from_iter(others.iter().map(|(_, node)| &node.name));
        let (more, names) = (count(names.len(), "more node"), few(&names, MOST_NAMED));
        faults.push(Check::Nodes.warning(
            format!("jobs keep failing on {more}: {names}"),
            "`sluice get nodes` marks each as Avoided. With so many, suspect the jobs, or \
             something that the nodes share.",
        ));
    }
    Ok(Check::Nodes.unless(faults, "no node has had several jobs fail in a row"))
}

async fn warning(client: &Client, node: &NodeInfo, until: Moment) -> Finding {
    // A job may have been pruned, or be one that the caller may not see.
    let title = async |id: &i64| match client.job_by_id(*id, JobView::Basic).await {
        Ok(job) => format!("{}/{} (id {id})", job.namespace, job.name),
        Err(_) => format!("id {id}"),
    };
    let latest = &node.failed_jobs[node.failed_jobs.len().saturating_sub(MOST_NAMED)..];
    let (name, jobs) = (
        &node.name,
        join_all(latest.iter().map(title)).await.join(", "),
    );
    Check::Nodes.warning(
        format!(
            "{name} is avoided until {until}, because these jobs failed on it in a row: {jobs}"
        ),
        format!(
            "`sluice why ID` says how each failed. If the node is at fault, run `kubectl cordon \
             {name}` and repair it: until then it still gets work that fits nowhere else."
        ),
    )
}
