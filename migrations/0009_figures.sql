-- Figures that count every attempt, every queue and every scheduler's pods. Only views change, so
-- the rows that are stored already are shown rightly too.

-- How long a job spent in each state that it entered. The last one is measured until now.
create view sluice.stays as
select job_id, to_state as state,
       coalesce(lead(at) over (partition by job_id order by step), now()) - at as length
from sluice.transitions;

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
