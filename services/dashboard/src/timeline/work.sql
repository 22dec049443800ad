-- The slots and promises on a page's nodes, which $1 to $3 list. $4 is when the window starts.
-- A node has at most $5 released slots, $6 held slots and $6 promises.
with page as (
    select * from unnest($1::text[], $2::text[], $3::text[])
        with ordinality as page(node, pool_node, cluster, row_index)
), held as (
    select row_index, page.cluster, job_id, attempt, assigned_at, released_at, preempted_by,
           row_number() over (partition by row_index order by assigned_at, job_id) as rank
    from page join dashboard.assignments using (node, pool_node) where released_at is null
), slots as (
    select * from held where rank <= $6
    union all
    select row_index, page.cluster, latest.*, 0 from page, lateral (
        select job_id, attempt, assigned_at, released_at, preempted_by from dashboard.assignments
        where node = page.node and pool_node = page.pool_node and released_at > to_timestamp($4)
        order by released_at desc limit $5
    ) as latest
), promises as materialized (
    -- Left to itself, the planner would read them again for each node.
    select * from dashboard.promises where node = any($1) and starts_at is not null
), promised as (
    select row_index, page.cluster, job_id, starts_at, ends_at,
           row_number() over (partition by row_index order by starts_at, job_id) as rank
    from page join promises using (node) where node = pool_node
), work as (
    select row_index, cluster, job_id, false as is_promise, released_at is not null as is_released,
           bool_or(preempted_by is not null) as preempted, count(*) as slots,
           min(assigned_at) as starts_at, max(released_at) as ends_at
    from slots group by row_index, cluster, job_id, attempt, released_at is not null
    union all
    select row_index, cluster, job_id, true, false, false, 1, starts_at, ends_at
    from promised where rank <= $6 group by row_index, cluster, job_id, starts_at, ends_at
)
select row_index as "row_index!", job_id as "job_id!", namespace as "namespace!", name as "name!",
       queue as "queue!", state as "state!: JobState", backfilled as "backfilled!",
       preempted as "preempted!", is_promise as "is_promise!", is_released as "is_released!",
       slots as "slots!",
       -- Until a job starts, it is in Slurm's queue and on no real node.
       date_part('epoch', case when node <> pool_node and started_at < coalesce(ends_at, 'infinity')
                               then greatest(starts_at, started_at) else starts_at end) as "starts_at!",
       date_part('epoch', case when is_promise or is_released then ends_at
                               else coalesce(started_at, now()) + time_limit end) as ends_at,
       date_part('epoch', case when not (is_promise or is_released)
                               then coalesce(started_at, now()) + expected_runtime end) as expected_end,
       start_promised as "start_promised!", runtime_basis
from work join page using (row_index),
     lateral (select * from dashboard.jobs where id = job_id offset 0) as job
where job.cluster = work.cluster
order by "starts_at!", job_id
