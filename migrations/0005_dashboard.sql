-- What the dashboard needs beyond the public views, and the role that reads them all.

-- A node's recent history. An assignment enters it once, when it is released, so neither submitting
-- nor starting a job pays for it.
create index assignments_by_node on sluice.assignments (node, coalesce(slurm_node, node), released_at)
    where released_at is not null;

-- `pool_node` differs from `node` on Slurm, where it is the partition's node in `dashboard.nodes`.
create or replace view dashboard.assignments as
select job_id, slot, pod, coalesce(slurm_node, node) as node, assigned_at, released_at, attempt,
       slurm_id, preempted_by, node as pool_node
from sluice.assignments;

-- The few jobs that a leader has in memory, which include all that are dispatched, assumed or running.
create view dashboard.active_jobs as
select id, namespace, name, queue, pool, state::text as state
from sluice.jobs where not closed and not shelved;

-- Slurm's real nodes, which Sluice knows only by having run on them.
create view dashboard.slurm_nodes as
with recursive partitions as (
    select nodes.name as pool_node, nodes.cluster, pool
    from sluice.nodes join sluice.pools on pools.name = pool where backend = 'slurm'
), used as (
    -- Steps through the index from one name to the next.
    select ''::text as name, pool_node, cluster, pool from partitions
    union all
    select next.name, pool_node, cluster, pool
    from used, lateral (
        select coalesce(slurm_node, node) as name from sluice.assignments
        where node = pool_node and coalesce(slurm_node, node) > used.name and released_at is not null
        order by 1 limit 1
    ) as next
)
select name, pool_node, cluster, pool from used where name not in ('', pool_node)
union
select slurm_node, pool_node, cluster, pool
from partitions join sluice.assignments on node = pool_node
where released_at is null and slurm_node is not null;

-- What each pool's ready nodes add up to.
create view dashboard.capacity as
select pool, key as resource, sluice.in_units(key, sum(value::float8 * alike)) as amount
from (select pool, allocatable, count(*) as alike from sluice.nodes where ready group by 1, 2) as kinds,
     jsonb_each_text(allocatable)
group by pool, key;

-- Roles belong to the server, so this one may exist already, or be made by another database's
-- migration at this moment. An owner who may not create it goes without: see docs/dashboard.md.
do $$
begin
    begin
        create role sluice_dashboard nologin;
    exception when duplicate_object or unique_violation or insufficient_privilege then
        null;
    end;
    if exists (select from pg_roles where rolname = 'sluice_dashboard') then
        grant usage on schema dashboard to sluice_dashboard;
        grant select on all tables in schema dashboard to sluice_dashboard;
        alter default privileges in schema dashboard grant select on tables to sluice_dashboard;
        -- A view calls functions as its reader, who needs no right on their schema for that.
        grant execute on function sluice.submit_status, sluice.in_units to sluice_dashboard;
    end if;
end
$$;
