-- Makes a job's steps cheaper to write, and keeps the busy tables from bloating. No table is
-- rewritten, and no large one is read.

-- Waiting for a lock holds up all who come after, so each try is brief.
do $$
begin
    perform set_config('lock_timeout', '500ms', true);
    for try in 1..60 loop
        begin
            lock sluice.jobs, sluice.transitions in access exclusive mode;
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

-- Naming `started_at` made every job's start write to every index. The old index still serves, so
-- a table that is too large to read under a lock keeps it, unless it is replaced by hand with
-- `create index concurrently`.
do $$
begin
    if pg_relation_size('sluice.jobs') < 256 << 20 then
        drop index sluice.jobs_that_roam;
        create index jobs_that_roam on sluice.jobs (lane, id) where roams is not null and not closed;
    end if;
end
$$;

-- The foreign key ran a query, and locked the job, for each transition. These run one for each statement.
alter table sluice.transitions drop constraint transitions_job_id_fkey;

create function sluice.require_jobs() returns trigger language plpgsql set enable_seqscan = off as $$
begin
    -- Not a join, whose plan would be kept from when the table was small.
    if exists (select from (select distinct job_id from added offset 0) as named
               where (select true from sluice.jobs where id = job_id) is null) then
        raise foreign_key_violation using message = 'a transition is of a job', constraint = tg_name;
    end if;
    return null;
end
$$;

create trigger transitions_have_jobs after insert on sluice.transitions referencing new table as added
    execute function sluice.require_jobs();

create function sluice.forget_transitions() returns trigger language plpgsql set enable_seqscan = off as $$
begin
    delete from sluice.transitions where job_id = any(array(select id from removed));
    return null;
end
$$;

create trigger transitions_go_with_jobs after delete on sluice.jobs referencing old table as removed
    execute function sluice.forget_transitions();

-- Neighbours take their steps together, so a page needs room for a second version of each.
alter table sluice.jobs set (fillfactor = 50);

-- By default a fifth of a table must be dead first, and the fronts of its indexes with it.
alter table sluice.jobs
    set (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_cost_limit = 1000);
alter table sluice.transitions
    set (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_cost_limit = 1000);
alter table sluice.assignments
    set (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_cost_limit = 1000);
