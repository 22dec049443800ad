-- Figures that count every attempt, every queue and every scheduler's pods. Only views change, so
-- the rows that are stored already are shown rightly too.

-- How long a job spent in each state that it entered. The last one is measured until now.
create view sluice.stays as
select job_id, to_state as state,
       coalesce(lead(at) over (partition by job_id order by step), now()) - at as length
from sluice.transitions;

-- A job's row has the start of its last attempt only, so a job with several needs its transitions.
-- The subqueries run only for such jobs, or shelved ones, and only if their column is asked for.
create or replace view dashboard.jobs as
select id, namespace, name, kind, queue, pool, priority,
       state::text as state,
       sluice.submit_status(state) as submit_status,
       coalesce(case when shelved then (
           select reason_code || ': ' || reason_message from sluice.shelves where lane = jobs.lane
       ) end, reason_code || ': ' || reason_message) as reason,
       pods, submitted_at, estimated_start, started_at, finished_at,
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
       end) as ran
from sluice.jobs;

-- One row, of all jobs. Summing `dashboard.queues` would miss those whose queue does not reach the top.
create view dashboard.totals as
select coalesce(sum(waiting), 0)::bigint as waiting,
       coalesce(sum(running), 0)::bigint as running,
       (select coalesce(jsonb_object_agg(resource, sluice.in_units(resource, amount)), '{}')
        from (select resource, sum(amount) as amount from sluice.holdings
              where scope = '' and amount > 0 group by resource) as amounts) as usage
from sluice.all_backlog;

-- Queues that do not exist, but that unfinished jobs name.
create view dashboard.missing_queues as
select queue as name,
       coalesce(usage, '{}') as usage,
       coalesce(waiting, 0) as waiting,
       coalesce(running, 0) as running
from (
    select queue, sum(waiting)::bigint as waiting, sum(running)::bigint as running
    from sluice.all_backlog where waiting > 0 or running > 0 group by queue
) as counts
full join (
    select queue, jsonb_object_agg(resource, sluice.in_units(resource, amount)) as usage
    from (select queue, resource, sum(amount) as amount from sluice.holdings
          where scope = '' and amount > 0 group by queue, resource) as amounts
    group by queue
) as used using (queue)
where not exists (select from sluice.queues where queues.name = queue);

-- A node stops being avoided when its time is up, whether or not a leader has rewritten its row.
create or replace view dashboard.nodes as
select name, cluster, pool, ready, cordoned, labels,
       (select coalesce(jsonb_object_agg(key, sluice.in_units(key, value::float8)), '{}')
        from jsonb_each_text(allocatable)) as allocatable,
       reservations,
       (select coalesce(jsonb_object_agg(key, sluice.in_units(key, value::float8)), '{}')
        from jsonb_each_text(residents)) as residents,
       case when avoided_until > now() then avoided_until end as avoided_until,
       case when avoided_until > now() then failed_jobs else '{}' end as failed_jobs
from sluice.nodes;
