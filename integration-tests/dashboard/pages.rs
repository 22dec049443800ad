//! Reservations are a pool's, and Postgres is stopped, so this has a stack to itself.

use fantoccini::Locator;
use serde_json::json;
use sqlx::AssertSqlSafe;

use super::browser::{Browser, programs};
use crate::harness::{ReasonCode, Scope, State, until};

/// It would leave text, either kind of quoted attribute, a title and a drawing.
const MARKUP: &str =
    r#""'></title></svg><img class=injected src=//localhost/x onerror=alert(1)>&lt;"#;

/// What the page has asked of another origin, links to absolutely, or was refused by its policy.
const STRAYS: &str = "(() => {
    const refusals = new ReportingObserver(() => {}, { buffered: true, types: ['csp-violation'] });
    refusals.observe();
    const links = [...document.querySelectorAll('[href], [src], [action]')]
        .map(it => it.getAttribute('href') ?? it.getAttribute('src') ?? it.getAttribute('action'));
    return [
        ...refusals.takeRecords().map(it => it.body.blockedURL),
        ...performance.getEntriesByType('resource').map(it => it.name)
            .filter(url => new URL(url).origin !== location.origin),
        ...links.filter(link => link.startsWith('/') || URL.canParse(link)),
    ];
})()";

struct Visit {
    t: Scope,
    browser: Browser,
}

#[tokio::test]
async fn the_pages_work_in_a_browser() {
    let Some(programs) = programs() else { return };
    let (t, browser) = (Scope::private().await, Browser::start(programs).await);
    let visit = Visit { t, browser };
    visit
        .the_timeline_shows_running_promised_backfilled_and_reserved()
        .await;
    visit.what_looks_like_html_stays_text().await;
    visit.an_update_keeps_scroll_focus_and_typing().await;
    visit.pages_of_jobs_do_not_slide().await;
    visit.an_absent_database_is_noticed_and_outlasted().await;
}

impl Visit {
    async fn open(&self, page: &str) {
        let url = self.t.stack.var("DASHBOARD_URL") + page;
        self.browser.client.goto(&url).await.unwrap();
    }

    async fn click(&self, link: &str) {
        let link = self.browser.client.find(Locator::LinkText(link)).await;
        link.unwrap().click().await.unwrap();
    }

    async fn the_timeline_shows_running_promised_backfilled_and_reserved(&self) {
        let Self { t, browser } = self;
        self.open("timeline").await;
        let (a, b) = (t.node("a").create().await, t.node("b").create().await);
        t.pod("holder")
            .cpu("4")
            .key("duration", "20m")
            .create()
            .await;
        let held = t.until_bound("holder").await;
        let free = if held == a { &b } else { &a };
        t.job("large", 2)
            .cpu("4")
            .key("duration", "5m")
            .create()
            .await;
        t.until_reason("large", ReasonCode::Resources).await;
        for name in ["short-1", "short-2"] {
            t.pod(name).key("duration", "10m").create().await;
        }
        let when = ["--start", "+30m", "--duration", "1h"];
        t.sluice(&[&["reserve", "firmware", "--nodes", &a], &when[..]].concat())
            .ok();

        let on = |node: &str, kind: &str| format!(".row[data-key$='/{node}'] {kind}");
        for (node, kind, name) in [
            (&held, ".bar.running", "holder"),
            (&a, ".bar.promised", "large"),
            (&b, ".bar.promised", "large"),
            (free, ".bar.backfilled", "short-1"),
            (free, ".bar.backfilled", "short-2"),
            (&a, ".band.reserved", "firmware"),
        ] {
            browser.until_shown(&on(node, kind), name).await;
        }
        assert!(browser.texts(&on(&b, ".band")).await.is_empty());

        let boxes = async |selector: &str| -> Vec<[f64; 4]> {
            let all = format!("[...document.querySelectorAll({})]", json!(selector));
            let edges =
                "it.getBoundingClientRect()).map(it => [it.left, it.top, it.right, it.bottom]";
            serde_json::from_value(browser.eval(&format!("{all}.map(it => {edges})")).await)
                .unwrap()
        };
        let [now, ..] = boxes(".rows > .now line").await[0];
        let [promise, ..] = boxes(".bar.promised").await[0];
        let [began, _, ends, _] = boxes(".bar.running").await[0];
        assert!(began <= now + 1.0 && now < ends && (ends - promise).abs() < 5.0);
        let fills = boxes(".bar.backfilled .left").await;
        assert!(fills.iter().all(|[_, _, right, _]| *right < promise));
        assert!(fills[0][3] <= fills[1][1], "one hides the other: {fills:?}");
    }

    async fn what_looks_like_html_stays_text(&self) {
        let Self { t, browser } = self;
        t.pod("held").key("hold", "true").create().await;
        let held = t.until_reason("held", ReasonCode::Held).await.id;
        t.sluice(&["prioritize", &held.to_string(), "--to", "7"])
            .ok();
        t.eventually("its priority", async || {
            t.row("held").await.unwrap().priority == 7
        })
        .await;
        let holder = t.until_state("holder", State::Running).await.id;
        // Kubernetes would refuse such names, but the pages must not rest on that.
        for change in [
            "jobs set name = $1",
            "jobs set reason_message = $1 where reason_code = 'Held'",
            "transitions set reason = $1",
            "assignments set pod = $1",
            "controls set actor = $1, detail = $1",
            "reservations set nodes = $1, actor = $1",
            "queues set problem = $1",
        ] {
            let update = sqlx::query(AssertSqlSafe(format!("update sluice.{change}")));
            let done = update.bind(MARKUP).execute(&t.database).await.unwrap();
            assert!(done.rows_affected() > 0, "{change}");
        }

        let typed: String = MARKUP.bytes().map(|byte| format!("%{byte:02X}")).collect();
        for (page, places) in [
            (
                String::new(),
                &["a.name", "td.clipped[title]", ".problem"][..],
            ),
            ("timeline".into(), &[".bar title", ".bar span"]),
            (format!("timeline?node={typed}&pool={typed}"), &[]),
            (format!("jobs?q={typed}"), &["a.name", "td.rest"]),
            (
                format!("jobs/{held}"),
                &["title", "h1", ".reason p", "[data-key=controls] td"],
            ),
            (format!("jobs/{holder}"), &[".prose", "[data-key=nodes] td"]),
        ] {
            self.open(&page).await;
            for place in places {
                browser.until_shown(place, MARKUP).await;
            }
            assert!(
                browser.texts(".injected, .failure").await.is_empty(),
                "{page}"
            );
            assert_eq!(browser.eval(STRAYS).await, json!([]), "{page}");
            browser.until_shown("#pulse", "Live").await;
        }
        // The same check does notice a refusal.
        browser
            .eval("document.body.setAttribute('style', 'color: red')")
            .await;
        until("a refusal", async || {
            browser.eval(STRAYS).await == json!(["inline"])
        })
        .await;
    }

    async fn an_update_keeps_scroll_focus_and_typing(&self) {
        let Self { t, browser } = self;
        for n in 0..55 {
            t.pod(&format!("many-{n}"))
                .key("hold", "true")
                .create()
                .await;
        }
        self.open("jobs").await;
        browser.until_shown("a.name", "many-54").await;
        for (field, keys) in [("[name=queue]", "left"), ("[name=q]", "half-ty")] {
            let input = browser.client.find(Locator::Css(field)).await.unwrap();
            input.send_keys(keys).await.unwrap();
        }
        browser.eval("scrollTo(0, 40)").await;

        t.pod("newcomer").key("hold", "true").create().await;
        browser.until_shown("a.name", "newcomer").await;
        let kept = "[scrollY, document.activeElement.value, document.forms[0].queue.value]";
        assert_eq!(browser.eval(kept).await, json!([40, "half-ty", "left"]));

        browser
            .eval("document.querySelector('a.name').focus()")
            .await;
        t.pod("latecomer").key("hold", "true").create().await;
        browser.until_shown("a.name", "latecomer").await;
        assert_eq!(
            browser.eval("document.activeElement.text").await,
            "newcomer"
        );
        assert_eq!(browser.eval(STRAYS).await, json!([]));
    }

    async fn pages_of_jobs_do_not_slide(&self) {
        let Self { t, browser } = self;
        self.open("jobs?q=MANY&state=waiting&queue=default").await;
        let first = browser.texts("a.name").await;
        self.click("Older →").await;
        let second = browser.texts("a.name").await;
        assert_eq!((first.len(), second.len()), (50, 5));
        assert!(second.iter().all(|name| !first.contains(name)));

        t.pod("many-more").key("hold", "true").create().await;
        t.until_reason("many-more", ReasonCode::Held).await;
        self.click("← Newer").await;
        assert_eq!(browser.texts("a.name").await, first);
        self.click("← Newer").await;
        assert_eq!(browser.texts("a.name").await, ["many-more"]);
        self.open("jobs?state=running").await;
        assert_eq!(browser.texts("td .badge").await, ["running"; 3]);
    }

    async fn an_absent_database_is_noticed_and_outlasted(&self) {
        let Self { t, browser } = self;
        t.stack.freeze("postgres");
        let end = "select pg_terminate_backend(pid) from pg_stat_activity
                   where application_name = 'sluice-dashboard'";
        sqlx::raw_sql(end).execute(&t.database).await.unwrap();
        browser
            .until_shown("#stale:not([hidden])", "The database is away")
            .await;
        assert_eq!(browser.texts("td .badge").await, ["running"; 3]);
        t.stack.thaw("postgres");
        browser.until_shown("#pulse", "Live").await;
        assert!(browser.texts("#stale:not([hidden])").await.is_empty());
    }
}
