-- What keeps one tenant from hurting another, and a gang from staying broken.

-- How many of its slots a job has lost with their nodes, and not yet had replaced.
alter table sluice.jobs add displaced integer not null default 0;

-- The longest that the slot's pod may take to stop, when a guarantee is being reclaimed from it.
alter table sluice.assignments add most_grace interval;

alter table sluice.nodes
    -- What other schedulers' pods request of it, in the units of `allocatable`.
    add residents jsonb not null default '{}',
    -- Until then it is used last, because several jobs in a row have failed on it.
    add avoided_until timestamptz,
    -- Those jobs.
    add failed_jobs bigint[] not null default '{}';

-- Why a shelf's jobs cannot start, if the reason is the same for them all. Their own rows are left alone.
alter table sluice.shelves
    add reason_code text,
    add reason_message text;

-- The pools of other clusters that could not start a job at once. A pool may take a job only
-- after all those that come before it in the job's list have passed.
create table sluice.passes (
    job_id bigint not null references sluice.jobs on delete cascade,
    pool   text not null,
    primary key (job_id, pool)
);

-- Kinds of job that keep failing to start, and of which only a few are tried at a time.
create table sluice.probations (
    cluster        text not null,
    -- A hash of the namespace and of all that makes jobs alike.
    kind           bigint not null,
    at_once        bigint not null check (at_once > 0),
    pause          interval not null,
    paused_until   timestamptz not null,
    last_failed_at timestamptz not null,
    reason_code    text not null,
    reason_message text not null,
    primary key (cluster, kind)
);
