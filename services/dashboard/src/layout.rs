//! What surrounds every page, and the pieces that pages share.

use axum::{
    Extension,
    extract::Request,
    middleware::Next,
    response::{IntoResponse, Response},
};
use maud::{DOCTYPE, Markup, Render, html};

use crate::{database::JobState, words};

/// A handler's answer, which [`frame`] makes into a document.
#[derive(Clone)]
pub(crate) struct Page {
    title: String,
    body: Markup,
}

impl Page {
    pub(crate) fn new(title: impl Into<String>, body: Markup) -> Self {
        let title = title.into();
        Self { title, body }
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        Extension(self).into_response()
    }
}

pub(crate) async fn frame(request: Request, next: Next) -> Response {
    let path = request.uri().path().to_owned();
    let mut response = next.run(request).await;
    let Some(page) = response.extensions_mut().remove::<Page>() else {
        return response;
    };
    // Every link is relative, since a proxy may serve all this below a path that is not known here.
    let root = match path.matches('/').count() {
        0 | 1 => "./".to_owned(),
        slashes => "../".repeat(slashes - 1),
    };
    let section = path.split('/').nth(1).unwrap_or_default();
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (page.title) " · Sluice" }
                link rel="icon" href={ (root) "icon.svg" };
                link rel="stylesheet" href={ (root) "style.css" };
                script defer src={ (root) "script.js" } {}
            }
            body {
                header {
                    a.brand href=(root) { img src={ (root) "icon.svg" } alt=""; span { "Sluice" } }
                    nav {
                        @for (to, name) in [("", "Overview"), ("timeline", "Timeline"), ("jobs", "Jobs")] {
                            a href={ (root) (to) } aria-current=[(to == section).then_some("page")] { (name) }
                        }
                    }
                    span #pulse {}
                }
                p #stale role="status" hidden {}
                main { (page.body) }
            }
        }
    };
    (response.status(), document).into_response()
}

/// A link to a page with those of the parameters that are not empty.
pub(crate) fn link(page: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(given)
        .finish();
    match query.as_str() {
        "" => page.to_owned(),
        _ => format!("{page}?{query}"),
    }
}

/// One of a pair of links between pages of a list. It is greyed where there is nowhere to go.
pub(crate) fn step(name: &str, to: Option<String>) -> Markup {
    html! { a.button href=[to] { (name) } }
}

/// How long ago or from now, with the time itself on hover.
pub(crate) fn moment(at: f64, now: f64) -> Markup {
    html! { time title=(words::utc(at)) { (words::relative(at - now)) } }
}

impl Render for JobState {
    fn render(&self) -> Markup {
        html! { span.badge.(self.0.as_str()) { (self.0.as_str()) } }
    }
}
