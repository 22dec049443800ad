//! Holds the Grafana dashboard and the alerts to what the services and the views really have.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::Value;
use sluice_runtime::Service;
use sqlx::AssertSqlSafe;

use crate::harness::{PATIENCE, Scope};

const GRAFANA: &str = include_str!("../../deploy/monitoring/grafana.json");
const ALERTS: &str = include_str!("../../deploy/monitoring/alerts.yaml");

/// As Grafana's Postgres source expands them, for the last hour and minute-wide steps.
const MACROS: [(&str, &str); 4] = [
    (
        "$__timeGroupAlias(finished_at, $__interval)",
        "floor(extract(epoch from finished_at) / 60) * 60 as \"time\"",
    ),
    (
        "$__timeFilter(finished_at)",
        "finished_at between $__timeFrom() and $__timeTo()",
    ),
    ("$__timeFrom()", "(now() - interval '1 hour')"),
    ("$__timeTo()", "now()"),
];

/// Each panel's queries of one language, by the field that holds them.
fn queries(field: &str) -> Vec<String> {
    let dashboard: Value = serde_json::from_str(GRAFANA).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.filter_map(|panel| panel["targets"].as_array());
    let found = targets.flatten().filter_map(|it| it[field].as_str());
    let found: Vec<_> = found.map(str::to_owned).collect();
    assert!(!found.is_empty(), "no panel has {field}");
    found
}

fn alerts() -> Vec<String> {
    let file: Value = serde_saphyr::from_str(ALERTS).unwrap();
    let rules = file["groups"][0]["rules"].as_array().unwrap().iter();
    let expression = |rule: &Value| rule["expr"].as_str().unwrap().to_owned();
    rules.map(expression).collect()
}

fn scrape(url: &str) -> String {
    let address = url.trim_start_matches("http://");
    let mut stream = TcpStream::connect(address.trim_end_matches("/metrics")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(head.contains(" 200 ") && head.contains("text/plain; version=0.0.4"));
    body.to_owned()
}

/// A line's name and labels, if it is `name{key="value",...} number`.
fn parse(line: &str) -> Option<(&str, BTreeMap<&str, &str>)> {
    let is_name = |name: &str| name.bytes().all(|c| c.is_ascii_lowercase() || c == b'_');
    let (name, rest) = line.split_once('{').filter(|(name, _)| is_name(name))?;
    let (labels, value) = rest.split_once("} ")?;
    value.parse::<f64>().ok()?;
    let labels = labels.split(',').map(|label| {
        let (key, value) = label.strip_suffix('"')?.split_once("=\"")?;
        is_name(key).then_some((key, value))
    });
    Some((name, labels.collect::<Option<_>>()?))
}

pub(super) fn every_named_metric_is_exported(t: &Scope) {
    let listed = fs::read_to_string(t.stack.dir().join("metrics")).unwrap();
    let urls: BTreeMap<_, _> = listed.lines().filter_map(|l| l.split_once(' ')).collect();
    let mut exported = BTreeSet::new();
    for service in Service::ALL.iter().map(|service| service.as_str()) {
        let text = scrape(urls[service]);
        assert!(text.contains("sluice_build_info{"), "{service}: {text}");
        for line in text.lines().filter(|line| !line.starts_with('#')) {
            let (name, labels) = parse(line).unwrap_or_else(|| panic!("{service}: {line}"));
            assert_eq!(labels["component"], service);
            let is_users = |value: &&str| ["default", "traced", "continued"].contains(value);
            assert!(!labels.values().any(is_users), "{line}");
            exported.insert(name.to_owned());
        }
    }
    for query in [queries("expr"), alerts()].concat() {
        let words = query.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let is_metric = |word: &&str| word.starts_with("sluice_") || word.starts_with("process_");
        let named: Vec<_> = words.filter(is_metric).collect();
        assert!(!named.is_empty(), "{query}");
        for name in named {
            assert!(exported.contains(name), "nothing exports {name}");
        }
    }
}

pub(super) async fn every_panels_sql_runs(t: &Scope) {
    for query in queries("rawSql") {
        let expand = |sql: String, (name, meaning)| sql.replace(name, meaning);
        let sql = MACROS.into_iter().fold(query, expand);
        assert!(!sql.contains("sluice."), "it must read only views: {sql}");
        let run = async || {
            let query = sqlx::query(AssertSqlSafe(sql.clone()));
            let rows = query.fetch_all(&t.database).await;
            !rows.unwrap_or_else(|why| panic!("{why}: {sql}")).is_empty()
        };
        t.eventually(&format!("rows from {sql}"), run).await;
    }
}
