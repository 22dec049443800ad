//! Nodes against time: what ran, what runs, and what is promised.

mod draw;
mod read;
mod tracks;
mod window;

use std::num::NonZeroU32;

use axum::extract::{Query, State, rejection::QueryRejection};
use maud::{Markup, html};
use serde::Deserialize;

use self::{
    read::{Chart, NODES_ON_A_PAGE},
    window::{Span, Window},
};
use crate::{
    database::Database,
    failure::{Failure, typed},
    layout::{Page, link, step},
    words,
};

struct Pool {
    name: String,
    connected: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Choice {
    span: Span,
    pool: String,
    node: String,
    page: Option<NonZeroU32>,
}

impl Choice {
    fn link(&self, span: Span, page: i64) -> String {
        let page = if page > 1 {
            page.to_string()
        } else {
            String::new()
        };
        let parameters = [
            ("span", span.name()),
            ("pool", &self.pool),
            ("node", &self.node),
            ("page", &page),
        ];
        link("timeline", &parameters)
    }

    fn controls(&self, pools: &[Pool], page: i64) -> Markup {
        html! {
            form.filters action="timeline" role="search" {
                input type="hidden" name="span" value=(self.span.name());
                input type="search" name="node" value=(self.node) placeholder="Find nodes" aria-label="Node";
                select name="pool" aria-label="Pool" {
                    option value="" { "All pools" }
                    @for pool in pools { option selected[pool.name == self.pool] { (pool.name) } }
                }
                div.segments role="group" aria-label="Span" {
                    @for span in Span::ALL {
                        a href=(self.link(span, page)) aria-current=[(span == self.span).then_some("true")] {
                            (span.name())
                        }
                    }
                }
            }
        }
    }
}

pub(crate) async fn page(
    State(database): State<Database>,
    choice: Result<Query<Choice>, QueryRejection>,
) -> Result<Page, Failure> {
    let Query(choice) = choice?;
    let (pool, node) = (typed("pool", &choice.pool)?, typed("node", &choice.node)?);
    let page = choice.page.map_or(1, |page| page.get().into());
    let mut at = database.snapshot().await?;
    let window = Window::around(at.now, choice.span);
    let pools = sqlx::query_as!(
        Pool,
        r#"select name as "name!", connected as "connected!" from dashboard.pools order by name"#,
    );
    let pools = pools.fetch_all(&mut *at.db).await?;
    let chart = Chart::read(&mut at, &window, pool, node, page).await?;
    drop(at);

    let is_shown = |pool: &Pool| chart.rows.iter().any(|row| row.node.pool == pool.name);
    let (skipped, later) = ((page - 1) * NODES_ON_A_PAGE, chart.later(&window));
    let shown_until = skipped + chart.rows.len() as i64;
    let body = html! {
        div.heading { h1 { "Timeline" } (choice.controls(&pools, page)) }
        @for pool in pools.iter().filter(|pool| !pool.connected && is_shown(pool)) {
            p.notice data-key={ "/" (pool.name) } {
                "The pool " b { (pool.name) } " has no controller connected, so this is its last known state."
            }
        }
        section.card.timeline data-key="chart" {
            (draw::legend())
            @if chart.rows.is_empty() {
                p.empty { "No node matches." }
            } @else {
                (draw::chart(&chart.rows, &window, pool.is_none() && pools.len() > 1))
            }
        }
        div.pager data-key="pager" {
            p {
                @if chart.nodes > NODES_ON_A_PAGE {
                    (words::count(skipped + 1)) " to " (words::count(shown_until)) " of "
                }
                (words::counted(chart.nodes, "node"))
                @if later > 0 { ", with " (words::counted(later, "reservation")) " beyond this span" }
            }
            @if page > 1 || shown_until < chart.nodes {
                @let previous = if chart.rows.is_empty() { 1 } else { page - 1 };
                (step("← Previous", (page > 1).then(|| choice.link(choice.span, previous))))
                (step("Next →", (shown_until < chart.nodes).then(|| choice.link(choice.span, page + 1))))
            }
        }
    };
    Ok(Page::new("Timeline", body))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(link: &str) -> Option<Choice> {
        Some(
            Query::try_from_uri(&format!("/{link}").parse().ok()?)
                .ok()?
                .0,
        )
    }

    #[test]
    fn fuzz_choices() {
        sluice_fuzz::text(
            &["timeline?span=6h&pool=p&node=%3Cscript%3E&page=2"],
            |link| {
                let Some(choice) = read(link) else {
                    return false;
                };
                let window = Window::around(1.8e9, choice.span);
                assert!(window.ticks().all(|tick| 0.0 < tick.x && tick.x < 1.0));
                assert!(!choice.controls(&[], 1).into_string().contains("<script"));
                let again = read(&choice.link(choice.span, 1));
                assert!(again.is_some_and(|it| it.span == choice.span && it.node == choice.node));
                true
            },
        );
    }
}
