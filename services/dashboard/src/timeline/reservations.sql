-- Operators' reservations of a page's nodes, which $1 and $2 list, that end after $3.
select row_index as "row_index!", reservations.name as "name!", queue, actor as "actor!",
       date_part('epoch', starts_at) as "starts_at!", date_part('epoch', ends_at) as "ends_at!"
from unnest($1::text[], $2::text[]) with ordinality as page(name, cluster, row_index)
join dashboard.nodes using (name, cluster)
join dashboard.reservations on reservations.name = any(nodes.reservations)
where ends_at > to_timestamp($3) order by starts_at, reservations.name
