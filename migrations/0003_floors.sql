-- When a group was granted its `minResources`, which it holds until it ends or goes back.
alter table sluice.jobs
    add admitted_at timestamptz,
    add constraint finished_holds_no_floor check (state <= 'running' or admitted_at is null);
