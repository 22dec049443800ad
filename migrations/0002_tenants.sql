-- Queues, quotas, accounting, dependencies and the operator's controls.

-- The home cluster's Queue resources. `default` has a row whether or not it has a resource.
create table sluice.queues (
    name         text primary key,
    parent       text,
    weight       integer not null check (weight > 0),
    paused       boolean not null,
    -- An encoded sluice.v1.QueueSpec. The other columns repeat it, for the views.
    spec         bytea not null,
    guaranteed   jsonb not null,
    quota_limit  jsonb not null,
    -- Itself and all above it, as far as they exist.
    lineage      text[] not null,
    problem      text
);

-- Kept apart from the resource, so that applying it again from Git does not undo a pause.
create table sluice.pauses (
    queue text primary key,
    actor text not null
);

create table sluice.reservations (
    name      text primary key,
    cluster   text not null,
    -- An encoded sluice.v1.NodeSelector, and the same in words.
    selector  bytea not null,
    nodes     text not null,
    starts_at timestamptz not null,
    ends_at   timestamptz not null,
    -- Null for maintenance.
    queue     text,
    actor     text not null,

    constraint ends_after_it_starts check (ends_at > starts_at)
);

-- Rises with any change to the three tables above, so that leaders can poll one row.
create table sluice.tenancy (version bigint not null);
insert into sluice.tenancy values (1);

create function sluice.tenancy_changed() returns trigger language plpgsql as $$
begin
    update sluice.tenancy set version = version + 1;
    return null;
end
$$;

create trigger changed before insert or update or delete on sluice.queues
    execute function sluice.tenancy_changed();
create trigger changed before insert or update or delete on sluice.pauses
    execute function sluice.tenancy_changed();
create trigger changed before insert or update or delete on sluice.reservations
    execute function sluice.tenancy_changed();

-- What open assignments hold, written in the same transaction as they are. `scope` is a node label
-- that some quota is narrowed to, as key=value, or empty for the total.
create table sluice.holdings (
    cluster   text not null,
    queue     text not null,
    namespace text not null,
    submitter text not null,
    scope     text not null,
    resource  text not null,
    amount    float8 not null check (amount >= 0),
    -- Amount-seconds up to `since` that have not yet been moved to `usage`.
    accrued   float8 not null default 0,
    since     timestamptz not null default now(),

    primary key (cluster, queue, namespace, submitter, scope, resource)
) with (fillfactor = 50);

create table sluice.usage (
    day       date not null,
    queue     text not null,
    namespace text not null,
    submitter text not null,
    resource  text not null,
    seconds   float8 not null,

    primary key (day, queue, namespace, submitter, resource)
) with (fillfactor = 70);

-- The decaying mean of what a queue has held, as of `at`. Fair share reads it.
create table sluice.history (
    queue    text not null,
    resource text not null,
    level    float8 not null,
    at       timestamptz not null,

    primary key (queue, resource)
) with (fillfactor = 50);

create function sluice.decayed(level float8, at timestamptz, half_life float8) returns float8
language sql stable parallel safe as $$
    select case when level < 1e-9 then 0
        else level * power(0.5::float8, least(greatest(date_part('epoch', now() - at), 0) / half_life, 64))
    end
$$;

-- Kept by each leader, so that nobody need count jobs.
create table sluice.backlog (
    cluster text not null,
    queue   text not null,
    waiting bigint not null,
    running bigint not null,

    primary key (cluster, queue)
) with (fillfactor = 50);

alter table sluice.jobs
    add submitter text not null,
    add time_limit interval;

alter table sluice.assignments add preempted_by text;

create table sluice.dependencies (
    job_id     bigint not null references sluice.jobs on delete cascade,
    name       text not null,
    -- Chosen once. No foreign key, since that job may be pruned first.
    on_job     bigint,
    outcome    sluice.state check (outcome > 'running'),
    created_at timestamptz not null default now(),

    primary key (job_id, name)
);

-- What operators have asked of a job, as standing values that are safe to apply twice.
create table sluice.overrides (
    job_id          bigint primary key references sluice.jobs on delete cascade,
    -- Null leaves it to the workload.
    held            boolean,
    priority        integer,
    time_limit      interval,
    -- Send this attempt back to the queue.
    requeue_attempt integer,
    -- Who last changed it.
    actor           text not null,
    version         bigint not null default 1,
    -- The last version whose effect is committed.
    applied         bigint not null default 0
);

create index overrides_to_apply on sluice.overrides (job_id) where applied < version;

-- Who did what. It outlives the jobs that it names.
create table sluice.controls (
    id        bigint generated always as identity primary key,
    at        timestamptz not null default now(),
    actor     text not null,
    action    text not null,
    job_id    bigint,
    namespace text,
    -- The name of the job, queue or reservation.
    target    text not null,
    detail    text not null
);

create index controls_by_job on sluice.controls (job_id) where job_id is not null;

-- The views count CPU in cores, where the tables count thousandths.
create function sluice.in_units(resource text, amount float8) returns float8
language sql immutable parallel safe as $$
    select case resource when 'cpu' then amount / 1000 else amount end
$$;

create view dashboard.queues as
select name, parent, weight,
       paused or exists (select from sluice.pauses where queue = name) as paused,
       guaranteed, quota_limit as "limit",
       coalesce(used.usage, '{}') as usage,
       coalesce(waiting, 0) as waiting,
       coalesce(running, 0) as running,
       problem
from sluice.queues
left join (
    select top, jsonb_object_agg(resource, sluice.in_units(resource, amount)) as usage
    from (
        select top, resource, sum(amount) as amount
        from sluice.holdings join sluice.queues on name = queue, unnest(lineage) as top
        where scope = '' and amount > 0 group by top, resource
    ) as amounts group by top
) as used on used.top = name
left join (
    select top, sum(waiting)::bigint as waiting, sum(running)::bigint as running
    from sluice.backlog join sluice.queues on name = queue, unnest(lineage) as top group by top
) as counts on counts.top = name;

create view dashboard.usage as
select day, queue, namespace, submitter, resource,
       sluice.in_units(resource, sum(seconds)) / 3600 as resource_hours
from (
    select day, queue, namespace, submitter, resource, seconds from sluice.usage
    union all
    select (now() at time zone 'UTC')::date, queue, namespace, submitter, resource,
           accrued + amount * greatest(date_part('epoch', now() - since), 0)
    from sluice.holdings where scope = ''
) as parts
group by day, queue, namespace, submitter, resource;

create view dashboard.controls as
select at, actor, action, job_id, namespace, target, detail from sluice.controls;

create view dashboard.reservations as
select name, cluster, nodes, starts_at, ends_at, queue, actor from sluice.reservations;

create or replace view dashboard.jobs as
select id, namespace, name, kind, queue, pool, priority,
       state::text as state,
       sluice.submit_status(state) as submit_status,
       reason_code || ': ' || reason_message as reason,
       pods, submitted_at, estimated_start, started_at, finished_at,
       reason_code, reason_message, attempt, cluster, pools_tried, submitter, time_limit
from sluice.jobs;

create or replace view dashboard.assignments as
select job_id, slot, pod, coalesce(slurm_node, node) as node, assigned_at, released_at, attempt,
       slurm_id, preempted_by
from sluice.assignments;
