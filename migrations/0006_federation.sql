-- Several matchers, jobs that may run in several clusters, and joint reservations.

-- The NUMA nodes that the slot's pod is bound to, one bit each.
alter table sluice.assignments add cells bigint not null default 0;

create table sluice.matchers (
    address    text primary key,
    expires_at timestamptz not null
) with (fillfactor = 30);

-- Which matcher plans each pool, and how much there is to plan. Each leader writes its own pools' rows.
create table sluice.deals (
    pool    text primary key,
    cluster text not null,
    matcher text,
    load    bigint not null
) with (fillfactor = 30);

-- Where the API asks the cluster about callers, manifests and logs.
alter table sluice.clusters add address text not null default '';

create table sluice.joints (
    -- That of its first party.
    id             bigint primary key,
    quorum         integer not null check (quorum > 0),
    hold_timeout   interval not null,
    retry_interval interval not null,
    ends_at        timestamptz not null,
    phase          text not null default 'gathering'
                   check (phase in ('gathering', 'resting', 'agreed', 'failed')),
    round          integer not null default 1,
    -- When the phase began, and when a party first held in it.
    since          timestamptz not null default now(),
    held_since     timestamptz,
    message        text not null default 'it holds its nodes until enough parties do'
);

create index joints_to_judge on sluice.joints (id) where phase in ('gathering', 'resting');

create trigger verdicts_are_final before update on sluice.joints for each row
    when (old.phase in ('agreed', 'failed'))
    execute function sluice.refuse('a joint reservation is decided once');

alter table sluice.jobs
    -- The clusters that may take it, if there are several. `cluster` is the one that has it now.
    add roams text[],
    add joint bigint references sluice.joints,
    -- The round of its joint reservation in which it holds its nodes.
    add held_round integer;

create index jobs_that_roam on sluice.jobs (lane, id)
    where roams is not null and started_at is null and not closed;
create index jobs_by_joint on sluice.jobs (joint) where joint is not null;

create or replace view dashboard.jobs as
select id, namespace, name, kind, queue, pool, priority,
       state::text as state,
       sluice.submit_status(state) as submit_status,
       reason_code || ': ' || reason_message as reason,
       pods, submitted_at, estimated_start, started_at, finished_at,
       reason_code, reason_message, attempt, cluster, pools_tried, submitter, time_limit,
       labels, array_index, exit_code, backfilled, submission is not null as from_api, joint as joint_id
from sluice.jobs;

create or replace view dashboard.pools as
select pools.name, pools.cluster, backend, expires_at > now() as connected, matcher
from sluice.pools join sluice.clusters on clusters.name = pools.cluster
left join sluice.deals on pool = pools.name;
