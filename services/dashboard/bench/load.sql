-- Fills a migrated, empty scratch database with a million jobs on 2,000 nodes and a Slurm of 200:
-- 790,000 that finished over a week, 8,000 running, 2,000 with the matcher and 200,000 shelved.
\set ON_ERROR_STOP on
begin;

do $$ begin
    assert not exists (select from sluice.jobs), 'this database has jobs: use a scratch one';
end $$;

insert into sluice.clusters values ('bench', 1, 'nobody', now() + interval '1 year');
insert into sluice.pools values ('main', 'bench', 'kubernetes', '{}'), ('slurm', 'bench', 'slurm', '{}');
insert into sluice.nodes (name, cluster, pool, ready, cordoned, labels, allocatable, reservations)
select 'node-' || n, 'bench', 'main', true, false, '{}'::jsonb,
       '{"cpu": 64000, "memory": 549755813888, "nvidia.com/gpu": 8, "pods": 110}'::jsonb,
       case when n % 20 = 0 then array['firmware'] else '{}' end
from generate_series(0, 1999) as n
union all
select 'sluice-slurm', 'bench', 'slurm', true, false, '{}', '{"cpu": 12800000}', '{}';
insert into sluice.reservations
values ('firmware', 'bench', '', 'every 20th', now() + interval '30m', now() + interval '4h', null, 'ops');

insert into sluice.queues (name, weight, paused, spec, guaranteed, quota_limit, lineage)
select 'team-' || n, 1, false, '', '{"cpu": 2000}', '{"cpu": 8000}', array['team-' || n]
from generate_series(0, 39) as n;
insert into sluice.holdings (cluster, queue, namespace, submitter, scope, resource, amount)
select 'bench', name, name, 'someone', '', 'cpu', 2400000 from sluice.queues;
insert into sluice.backlog select 'bench', name, 50, 200 from sluice.queues;
insert into sluice.shelves select n, 'bench', 'team-' || n, 5000 from generate_series(0, 39) as n;

insert into sluice.jobs (
    id, cluster, pool, pools_tried, kind, namespace, workload, name, queue, priority, pods, spec, state,
    attempt, reason_code, reason_message, submitted_at, started_at, finished_at, failed_pods, closed,
    submitter, time_limit, submission, lane, shelved, backfilled, estimated_start, reserved_nodes,
    reserved_until)
select n, 'bench', case when n % 10 = 0 then 'slurm' else 'main' end, '{main}', 'Job', 'team-' || n % 40,
       md5(n::text), (array['train', 'eval', 'etl', 'render'])[1 + n % 4] || '-' || left(md5(n::text), 10),
       'team-' || n % 40, 0, 1, convert_to(repeat(md5(n::text), 6), 'UTF8'), state, 1,
       case when state > 'running' then 'Completed' end,
       case when state > 'running' then 'its workload has ended' end,
       at - interval '1h', case when state >= 'running' then at - interval '20m' end,
       case when state > 'running' then at end, 0, state > 'running', 'someone', interval '2h',
       case when state = 'pending' then n end, case when state = 'pending' then n % 40 end,
       state = 'pending', n % 7 = 0, case when state = 'dispatched' then now() + interval '100m' end,
       case when is_promised then array(select 'node-' || (n + k) % 2000 from generate_series(0, 63) as k) end,
       case when is_promised then now() + interval '4h' end
from generate_series(1, 1000000) as n, lateral (
    select case when n > 800000 then 'pending' when n > 798000 then 'dispatched'
                when n > 790000 then 'running' when n % 53 = 0 then 'failed'
                else 'succeeded' end::sluice.state as state,
           now() - greatest(790000 - n, 0) * interval '0.765s' as at,
           n between 798001 and 800000 and n % 100 = 1 as is_promised
) as plan;

insert into sluice.assignments
    (job_id, serial, slot, attempt, role, node, slurm_node, pod, pod_uid, draining, assigned_at, released_at)
select id, 0, 0, 1, 0, case pool when 'slurm' then 'sluice-slurm' else 'node-' || id / 3 % 2000 end,
       case pool when 'slurm' then 'c' || id / 10 % 200 end, name, workload, false, started_at, finished_at
from sluice.jobs where started_at is not null order by id;

insert into sluice.transitions (job_id, at, step, attempt, from_state, to_state, position)
select id, submitted_at, step, 1, from_state::sluice.state, coalesce(to_state::sluice.state, state), id
from sluice.jobs, (values (0, null, 'new'), (1, 'new', 'pending'), (2, 'pending', 'dispatched'),
                          (3, 'dispatched', 'assumed'), (4, 'assumed', 'running'), (5, 'running', null)
                  ) as steps (step, from_state, to_state)
where coalesce(to_state::sluice.state <= state, state > 'running');

commit;
vacuum analyze;
