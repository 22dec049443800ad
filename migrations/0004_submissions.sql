-- Jobs that arrive by gRPC, cancelling, watching, and what the timeline shows.

-- What a caller sent. The jobs of an array share a row. Manifests hold `env` values: no view may show them.
create table sluice.submissions (
    -- That of its first job.
    id        bigint primary key,
    -- An encoded sluice.v1.Manifest, Identity and JobSpec.
    manifest  bytea not null,
    submitter bytea not null,
    spec      bytea not null,
    -- How many of its jobs have not been pruned. It goes with the last.
    jobs      integer not null check (jobs >= 0)
) with (fillfactor = 90);

-- The results of calls that had an idempotency key.
create table sluice.requests (
    submitter text not null,
    key       text not null,
    -- Of the request, to tell a repeat from a reuse of the key.
    digest    bytea not null,
    -- An encoded sluice.v1.BatchSubmitJobsResponse.
    response  bytea not null,
    at        timestamptz not null default now(),

    primary key (submitter, key)
);

create index requests_to_prune on sluice.requests (at);

alter table sluice.jobs
    add labels jsonb not null default '{}',
    -- For a submitted job, whose `workload` is the token that its objects are marked with.
    add submission bigint,
    add array_index integer,
    add lane bigint,
    -- A shelved job is in no leader's memory, and whoever locks its row may change it.
    add shelved boolean not null default false,
    add exit_code integer,
    -- It started ahead of a job that had a reservation.
    add backfilled boolean not null default false,
    -- Promised to it from `estimated_start` to `reserved_until`.
    add reserved_nodes text[],
    add reserved_until timestamptz,
    add constraint only_submissions_have_lanes check ((submission is null) = (lane is null)),
    add constraint shelved_has_not_moved check (not shelved or (lane is not null and state <= 'pending'));

create index jobs_on_the_shelf on sluice.jobs (lane, id) where shelved;
create index jobs_with_leaders on sluice.jobs (cluster) where not closed and not shelved;

-- How many like jobs are shelved, changed in the same transaction as they are.
create table sluice.shelves (
    lane    bigint primary key,
    cluster text not null,
    queue   text not null,
    jobs    bigint not null
) with (fillfactor = 30);

alter table sluice.overrides add cancelled boolean not null default false;

-- Watches read transitions in the order of their transactions' ids, and never beyond the oldest
-- that is still open, so that none is passed before it commits. A database that is restored into
-- another server meets lower ids, which `lead` makes up for.
create table sluice.log_clock (lead bigint not null);
insert into sluice.log_clock values (0);

create function sluice.log_position() returns bigint language sql as $$
    select pg_current_xact_id()::text::bigint + lead from sluice.log_clock
$$;

-- Every transition at a lower position that will ever commit has done so.
create function sluice.log_horizon() returns bigint language sql stable as $$
    select pg_snapshot_xmin(pg_current_snapshot())::text::bigint + lead from sluice.log_clock
$$;

alter table sluice.transitions add position bigint not null default 0;
alter table sluice.transitions alter position set default sluice.log_position();
create index transitions_to_watch on sluice.transitions (position, job_id, step);

-- A copy for people to read, at most a second or two old. Amounts are in the units of `holdings`.
create table sluice.nodes (
    name         text not null,
    cluster      text not null,
    pool         text not null,
    ready        boolean not null,
    cordoned     boolean not null,
    labels       jsonb not null,
    allocatable  jsonb not null,
    -- The operators' reservations whose selectors match it.
    reservations text[] not null,

    primary key (name, cluster)
);

create view sluice.all_backlog as
select queue, waiting, running from sluice.backlog
union all
select queue, jobs, 0 from sluice.shelves;

create or replace view dashboard.queues as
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
    from sluice.all_backlog join sluice.queues on name = queue, unnest(lineage) as top group by top
) as counts on counts.top = name;

create or replace view dashboard.jobs as
select id, namespace, name, kind, queue, pool, priority,
       state::text as state,
       sluice.submit_status(state) as submit_status,
       reason_code || ': ' || reason_message as reason,
       pods, submitted_at, estimated_start, started_at, finished_at,
       reason_code, reason_message, attempt, cluster, pools_tried, submitter, time_limit,
       labels, array_index, exit_code, backfilled
from sluice.jobs;

create view dashboard.nodes as
select name, cluster, pool, ready, cordoned, labels,
       (select coalesce(jsonb_object_agg(key, sluice.in_units(key, value::float8)), '{}')
        from jsonb_each_text(allocatable)) as allocatable,
       reservations
from sluice.nodes;

create view dashboard.pools as
select pools.name, cluster, backend, expires_at > now() as connected
from sluice.pools join sluice.clusters on clusters.name = cluster;

-- What waiting jobs have been promised. `ends_at` is null for a job that is not expected to end.
create view dashboard.promises as
select id as job_id, unnest(reserved_nodes) as node, estimated_start as starts_at,
       reserved_until as ends_at
from sluice.jobs where not closed and not shelved and reserved_nodes is not null;

-- Dry runs, which the replica that was asked leaves for the cluster's leader to answer.
create unlogged table sluice.questions (
    id      bigint generated always as identity primary key,
    cluster text not null,
    -- Encoded sluice.v1.Report messages, and a sluice.v1.Forecast for each.
    reports bytea[] not null,
    answers bytea[],
    at      timestamptz not null default now()
);
