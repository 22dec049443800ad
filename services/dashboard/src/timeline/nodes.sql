-- One page of nodes. $1 is a pool or null, $2 part of a name, $3 the page's size and $4 its offset.
-- A whole name finds that node alone. Numbers that end names are sorted as numbers.
with found as (
    select * from (select name, name as pool_node, cluster, pool from dashboard.nodes
                   union all
                   select name, pool_node, cluster, pool from dashboard.slurm_nodes) as nodes
    where ($1::text is null or pool = $1) and strpos(lower(name), lower($2)) > 0
), page as (
    select *, count(*) over () as matching, row_number() over (
               order by pool, name <> pool_node, rtrim(name, '0123456789') collate "C", length(name), name
           ) as row_index
    from found where name = $2 or not exists (select from found where name = $2)
    order by row_index limit $3 offset $4
)
select page.name as "name!", pool_node as "pool_node!", page.cluster as "cluster!", page.pool as "pool!",
       ready as "ready!", cordoned as "cordoned!", matching as "matching!",
       avoided_until is not null as "avoided!",
       page.name = pool_node and backend is not distinct from 'slurm' as "is_partition!",
       case page.name when pool_node then allocatable else '{}' end as "allocatable!"
from page
join dashboard.nodes on nodes.name = pool_node and nodes.cluster = page.cluster
left join dashboard.pools on pools.name = page.pool
order by row_index
