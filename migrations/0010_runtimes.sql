-- Learned runtimes, and the start times that rest on them.

-- The latest runs of jobs that are alike in one way. It refers to no job, so it outlives pruning,
-- and each cluster's leader keeps its rows to a fixed number.
create table sluice.lineages (
    cluster   text not null,
    namespace text not null,
    -- A hash of what the jobs have in common.
    key       bigint not null,
    -- An encoded sluice.v1.Lineage.
    lineage   bytea not null,
    primary key (cluster, namespace, key)
) with (fillfactor = 70);

alter table sluice.jobs
    add start_by timestamptz,
    -- It has a reservation, and all in its way has a time limit.
    add start_promised boolean not null default false,
    add expected_runtime interval,
    add runtime_basis text,
    -- The row of `lines` that has its times, while it waits where no matcher sees it.
    add line bigint;

-- When the first and the last of a line of like jobs should start. Those between are spread out by
-- id, so that a line can move without its jobs' rows being written.
create table sluice.lines (
    cluster     text not null,
    -- The jobs' `line`, or their `lane` if they are shelved.
    line        bigint not null,
    first_id    bigint not null,
    last_id     bigint not null,
    first_start timestamptz not null,
    last_start  timestamptz not null,
    first_by    timestamptz not null,
    last_by     timestamptz not null,
    -- For a shelf, the job that last left it.
    front_id    bigint,
    primary key (cluster, line)
) with (fillfactor = 30);

-- Shelved jobs are expected to run as long as the one that last left their shelf, if it is the same work.
create view sluice.shelf_fronts as
select lines.cluster, lines.line, submission, spec, expected_runtime, runtime_basis
from sluice.lines join sluice.jobs on id = front_id;

-- A job's row has the start of its last attempt only, so a job with several needs its transitions.
-- The subqueries run only for the jobs that need them, and only if their column is asked for.
create or replace view dashboard.jobs as
select id, namespace, name, kind, queue, pool, priority,
       state::text as state,
       sluice.submit_status(state) as submit_status,
       coalesce(case when shelved then (
           select reason_code || ': ' || reason_message from sluice.shelves where lane = jobs.lane
       ) end, reason_code || ': ' || reason_message) as reason,
       pods, submitted_at,
       case when shelved or line is not null then (
           select first_start + make_interval(secs => date_part('epoch', last_start - first_start)
               * greatest(0, least(jobs.id, last_id) - first_id) / greatest(1, last_id - first_id))
           from sluice.lines
           where cluster = jobs.cluster and line = case when shelved then jobs.lane else jobs.line end
       ) else estimated_start end as estimated_start,
       started_at, finished_at,
       coalesce(case when shelved then (
           select reason_code from sluice.shelves where lane = jobs.lane
       ) end, reason_code) as reason_code,
       coalesce(case when shelved then (
           select reason_message from sluice.shelves where lane = jobs.lane
       ) end, reason_message) as reason_message,
       attempt, cluster, pools_tried, submitter, time_limit,
       labels, array_index, exit_code, backfilled, submission is not null as from_api, joint as joint_id,
       greatest(interval '0', case attempt
           when 1 then coalesce(started_at, finished_at, now()) - submitted_at
           else (select justify_hours(
                     coalesce(finished_at, now()) - submitted_at - coalesce(sum(length), interval '0'))
                 from sluice.stays where job_id = jobs.id and stays.state = 'running')
       end) as waited,
       greatest(interval '0', case attempt
           when 1 then coalesce(finished_at, now()) - started_at
           else (select justify_hours(sum(length))
                 from sluice.stays where job_id = jobs.id and stays.state = 'running')
       end) as ran,
       case when shelved then (
           select expected_runtime from sluice.shelf_fronts
           where cluster = jobs.cluster and line = jobs.lane
             and (submission = jobs.submission or spec = jobs.spec)
       ) else expected_runtime end as expected_runtime,
       case when shelved or line is not null then (
           select first_by + make_interval(secs => date_part('epoch', last_by - first_by)
               * greatest(0, least(jobs.id, last_id) - first_id) / greatest(1, last_id - first_id))
           from sluice.lines
           where cluster = jobs.cluster and line = case when shelved then jobs.lane else jobs.line end
       ) else start_by end as start_by,
       start_promised,
       case when shelved then (
           select runtime_basis from sluice.shelf_fronts
           where cluster = jobs.cluster and line = jobs.lane
             and (submission = jobs.submission or spec = jobs.spec)
       ) else runtime_basis end as runtime_basis
from sluice.jobs;

create or replace view dashboard.promises as
select id as job_id, unnest(reserved_nodes) as node,
       case when start_promised then start_by else estimated_start end as starts_at,
       reserved_until as ends_at, start_promised
from sluice.jobs where not closed and not shelved and reserved_nodes is not null;
