-- What the queue acts on, apart from what users are told; the figures of reasons; any kind of
-- workload; and plainer names. No table is rewritten, and of jobs only those in leaders' memory are read.

-- Waiting for a lock holds up all who come after, so each try is brief.
do $$
begin
    perform set_config('lock_timeout', '500ms', true);
    for try in 1..60 loop
        begin
            lock sluice.jobs, sluice.transitions, sluice.shelves, sluice.nodes, sluice.probations,
                 sluice.lineages in access exclusive mode;
            exit;
        exception when lock_not_available or deadlock_detected then
            if try = 60 then
                raise;
            end if;
            perform pg_sleep(1);
        end;
    end loop;
    perform set_config('lock_timeout', '3s', true);
end
$$;

alter table sluice.jobs
    -- `kind` is now the kind that users are shown. All but `Pod` and `Group` can be suspended.
    drop constraint jobs_kind_check,
    -- Why it waits, is being stopped or has ended, as far as the queue acts on that. Nothing is
    -- decided by `reason_code`, which is for users.
    add cause text,
    -- The numbers in the reason's message, or null if it has none:
    -- [{"measure": "needed", "resource": "cpu", "amount": 4000}].
    add reason_figures jsonb;

-- The rows that exist are known to pass, so they are not read.
alter table sluice.jobs
    add constraint kind_is_named check (kind <> '') not valid,
    add constraint cause_is_known check (cause in (
        'awaits_pods', 'awaits_dependency', 'must_wait', 'fits_no_node', 'over_limit', 'no_matcher',
        'preempted', 'time_limit', 'dependency_failed', 'cancelled'
    )) not valid;

alter table sluice.transitions add reason_figures jsonb;
alter table sluice.shelves add reason_figures jsonb;
alter table sluice.probations add reason_figures jsonb;

-- A shelved job has no cause until a leader takes it, and nobody reads a closed job's.
update sluice.jobs set cause = found.cause
from (
    select id, case
        when state = 'new' then case reason_code
            when 'MembersMissing' then 'awaits_pods'
            when 'Dependency' then 'awaits_dependency'
        end
        when state in ('pending', 'dispatched') then case
            when reason_code is null or reason_code = 'Moved' then null
            when state = 'pending' and reason_code = 'Behind' then null
            when reason_code in ('Unsatisfiable', 'PoolClosed') then 'fits_no_node'
            when reason_code = 'OverLimit' then 'over_limit'
            when reason_code = 'NoMatcher' then 'no_matcher'
            else 'must_wait'
        end
        when state = 'running' then case reason_code when 'Preempted' then 'preempted' end
        else case reason_code
            when 'TimeLimit' then 'time_limit'
            when 'DependencyFailed' then 'dependency_failed'
            when 'Cancelled' then 'cancelled'
        end
    end as cause
    from sluice.jobs where not closed and not shelved
) as found
where jobs.id = found.id and found.cause is not null and not closed and not shelved;

alter table sluice.lineages rename to run_histories;
alter table sluice.run_histories rename lineage to runs;
alter index sluice.lineages_pkey rename to run_histories_pkey;
alter table sluice.nodes rename residents to unmanaged_requests;
alter table sluice.probations rename kind to lane;

-- These keep their names, because a chart that is rolled back must still run on this database.
comment on column sluice.jobs.lane is 'Its shelf: a hash of all that makes submitted jobs alike';
comment on column sluice.shelves.lane is 'The shelf''s id';
comment on column sluice.queues.lineage is 'Its ancestry: itself and the queues above it, nearest first';
comment on column sluice.assignments.cells is 'The NUMA nodes that its pod is bound to, one bit each';
comment on column sluice.jobs.roams is 'The clusters that it may migrate to, if there are several';
comment on table sluice.deals is 'Which matcher plans each pool';
