-- $1 to $21 have an element for each submission, and $22 to $24 one for each job.
-- Labels are parsed once for each submission, not for each job.
with given as materialized (
    select *, labels::jsonb as parsed_labels from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21)
      as it(submission, jobs, manifest, identity, spec, lane, secret, kind, namespace, name, labels, queue,
            priority, pods, submitter, time_limit, submitted, code, message, after, clusters)
), job as (
    select * from unnest($22, $23, $24) as it(id, submission, array_index) join given using (submission)
), submissions as (
    insert into sluice.submissions (id, manifest, submitter, spec, jobs)
    select submission, manifest, identity, spec, jobs from given
), jobs as (
    insert into sluice.jobs (
        id, cluster, pools_tried, kind, namespace, workload, name, queue, priority, pods, spec, state, attempt,
        reason_code, reason_message, submitted_at, failed_pods, closed, submitter, time_limit, labels,
        submission, array_index, lane, shelved, roams)
    select id, split_part(clusters, ',', 1), '{}', kind, namespace, to_hex(id) || '-' || secret, concat_ws('-', name, array_index), queue,
           priority, pods, spec, case when code is null then 'pending' else 'new' end::sluice.state, 1,
           coalesce(code, 'Behind'), coalesce(message, 'it is stored, and is planned next unless jobs just like it came first'),
           to_timestamp(submitted), 0, false, submitter, make_interval(secs => time_limit), parsed_labels,
           submission, array_index, lane, true, case when clusters like '%,%' then string_to_array(clusters, ',') end
    from job
), dependencies as (
    insert into sluice.dependencies (job_id, name)
    select distinct id, unnest(string_to_array(after, ',')) from job where after <> ''
)
insert into sluice.transitions (job_id, at, step, attempt, from_state, to_state, reason, position)
select id, to_timestamp(submitted) + step * interval '1 microsecond', step, 1, from_state, to_state,
       code || ': ' || message, (select sluice.log_position())
from job join (values (0, null::sluice.state, 'new'::sluice.state), (1, 'new', 'pending'))
    as steps(step, from_state, to_state) on step = 0 or code is null
