-- Moves what a cluster's holdings have accrued to the day's usage, and to each queue's decaying mean.
-- $1 is the cluster, and $2 the half-life in seconds. Rows that clusters share are written in key
-- order, so that two leaders cannot deadlock.
with due as (
    select queue, namespace, submitter, resource,
           accrued + amount * greatest(date_part('epoch', now() - since), 0) as seconds,
           greatest(date_part('epoch', now() - since), 0) as held_for, accrued, amount
    from sluice.holdings where cluster = $1 and scope = ''
), restarted as (
    update sluice.holdings set accrued = 0, since = now() where cluster = $1 and amount > 0
), emptied as (
    delete from sluice.holdings where cluster = $1 and amount = 0
), accounted as (
    insert into sluice.usage as old (day, queue, namespace, submitter, resource, seconds)
    select (now() at time zone 'UTC')::date, queue, namespace, submitter, resource, seconds
    from due order by queue, namespace, submitter, resource
    on conflict (day, queue, namespace, submitter, resource) do update
    set seconds = old.seconds + excluded.seconds
)
-- The mean tends to an amount that is held steadily, however long since usage was last recorded.
insert into sluice.history as old (queue, resource, level, at)
select queue, resource,
       sum(accrued * ln(2) / $2 + amount * (1 - power(0.5::float8, least(held_for / $2, 64)))), now()
from due group by queue, resource order by queue, resource
on conflict (queue, resource) do update
set level = sluice.decayed(old.level, old.at, $2) + excluded.level, at = now()
