//! The list of jobs, newest first.

mod search;

use axum::extract::{Query, State, rejection::QueryRejection};
use maud::{Markup, html};
use serde::Deserialize;

use self::search::{Found, Row, Search, StateFilter};
use crate::{
    database::Database,
    failure::{Failure, typed},
    layout::{Page, link, moment, step},
    words,
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Filter {
    q: String,
    state: String,
    namespace: String,
    queue: String,
    pool: String,
    /// Pages are bounded by ids, so that they do not slide as jobs arrive.
    before: Option<i64>,
    after: Option<i64>,
}

impl Filter {
    fn search(&self) -> Result<Search<'_>, Failure> {
        let unknown = || {
            let known = StateFilter::ALL.map(StateFilter::as_str).join(", ");
            Failure::BadQuery(format!("state must be one of {known}."))
        };
        let state = |word| StateFilter::parse(word).ok_or_else(unknown);
        Ok(Search {
            text: typed("q", &self.q)?,
            state: typed("state", &self.state)?.map(state).transpose()?,
            namespace: typed("namespace", &self.namespace)?,
            queue: typed("queue", &self.queue)?,
            pool: typed("pool", &self.pool)?,
            before: self.before,
            after: self.after,
        })
    }

    fn link(&self, bound: &str, id: i64) -> String {
        let parameters = [
            ("q", self.q.as_str()),
            ("state", &self.state),
            ("namespace", &self.namespace),
            ("queue", &self.queue),
            ("pool", &self.pool),
            (bound, &id.to_string()),
        ];
        link("jobs", &parameters)
    }

    fn form(&self) -> Markup {
        html! {
            form.filters action="jobs" role="search" {
                input.wide type="search" name="q" value=(self.q) placeholder="Search by name or id" aria-label="Name or id";
                select name="state" aria-label="State" {
                    option value="" { "Any state" }
                    @for state in StateFilter::ALL.map(StateFilter::as_str) {
                        option selected[state == self.state] { (state) }
                    }
                }
                @for (name, label, value) in [
                    ("namespace", "Namespace", &self.namespace),
                    ("queue", "Queue", &self.queue),
                    ("pool", "Pool", &self.pool),
                ] {
                    input name=(name) value=(value) placeholder=(label) aria-label=(label);
                }
                button { "Search" }
            }
        }
    }
}

pub(crate) async fn page(
    State(database): State<Database>,
    filter: Result<Query<Filter>, QueryRejection>,
) -> Result<Page, Failure> {
    let Query(filter) = filter?;
    let search = filter.search()?;
    let mut at = database.snapshot().await?;
    let Found {
        rows,
        newer_than,
        older_than,
    } = search.run(&mut at).await?;
    let body = html! {
        div.heading { h1 { "Jobs" } (filter.form()) }
        section.card {
            @if rows.is_empty() {
                p.empty { "No job matches." }
            } @else {
                div.scroll { table {
                    thead { tr {
                        th.number.extra { "ID" } th { "Name" } th { "State" } th.extra { "Namespace" }
                        th.extra { "Queue" } th.number.extra { "Pods" } th { "Submitted" }
                        th.extra { "Time" } th.extra.rest { "Reason" }
                    } }
                    tbody { @for job in &rows { (row(job, at.now)) } }
                } }
            }
        }
        div.pager {
            (step("← Newer", newer_than.map(|id| filter.link("after", id))))
            (step("Older →", older_than.map(|id| filter.link("before", id))))
        }
    };
    Ok(Page::new("Jobs", body))
}

fn row(job: &Row, now: f64) -> Markup {
    html! {
        tr data-key=(job.id) {
            td.number.quiet.extra { (job.id) }
            td.clipped { a.name href={ "jobs/" (job.id) } title=(job.name) { (job.name) } }
            td { (job.state) }
            td.clipped.extra { (job.namespace) }
            td.clipped.extra { (job.queue) }
            td.number.extra { (job.pods) }
            td.quiet { (moment(job.submitted_at, now)) }
            td.extra {
                @if let Some(start) = job.estimated_start.filter(|_| job.state.0.is_waiting()) {
                    span.quiet { "starts " (moment(start.max(now), now)) }
                } @else if job.started_at.is_some() || job.ran > 0.0 {
                    (words::duration(job.ran))
                }
            }
            td.clipped.quiet.extra.rest title=[&job.reason] { (job.reason.as_deref().unwrap_or("")) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(link: &str) -> Option<Filter> {
        Some(
            Query::try_from_uri(&format!("/{link}").parse().ok()?)
                .ok()?
                .0,
        )
    }

    #[test]
    fn fuzz_searches() {
        let samples =
            ["jobs?q=a+%3Cscript%3E&state=failed&namespace=n&queue=%C3%A9&pool=p&before=9"];
        sluice_fuzz::text(&samples, |link| {
            let Some(filter) = read(link).filter(|filter| filter.search().is_ok()) else {
                return false;
            };
            let form = filter.form().into_string();
            assert!(!form.contains("<script"));
            let again = read(&filter.link("after", 1)).unwrap();
            assert_eq!(again.form().into_string(), form);
            true
        });
    }
}
