//! Fluxion's operations, through `sluice match` and the matcher's `Graphs` service.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use sluice_proto::v1::{self, MatchPolicy, MatchStatus, graphs_client::GraphsClient};
use tonic::{
    Code, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use crate::harness::{Output, SLUICE, Stack};

/// Two nodes, `a` and `b`.
const GRAPH: &str = r#"{"graph": {
  "nodes": [
    {"id": "0", "metadata": {"type": "cluster", "name": "c", "id": 0}},
    {"id": "1", "metadata": {"type": "node", "name": "a", "id": 0}},
    {"id": "2", "metadata": {"type": "node", "name": "b", "id": 1}}],
  "edges": [{"source": "0", "target": "1"}, {"source": "0", "target": "2"}]}}"#;

fn whole_nodes(count: u32) -> String {
    format!(
        "version: 1\n\
         resources: [{{type: slot, count: {count}, with: [{{type: node, count: 1}}]}}]\n\
         attributes: {{system: {{duration: 60}}}}\n"
    )
}

fn sluice_match(folder: &tempfile::TempDir, graph: &str) -> Command {
    fs::write(folder.path().join("graph.json"), graph).unwrap();
    let mut command = Command::new(SLUICE);
    command.current_dir(folder);
    command.args(["match", "--graph", "graph.json", "--policy", "hinode"]);
    command
}

fn without_micros(line: &str) -> Value {
    let mut result: Value = serde_json::from_str(line).unwrap();
    let micros = result.as_object_mut().unwrap().remove("micros");
    assert_eq!(
        micros.is_some_and(|micros| micros.is_number()),
        result["status"] != "error"
    );
    result
}

#[test]
fn match_answers_each_step_as_it_comes_and_goes_on_after_a_bad_one() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = sluice_match(&folder, GRAPH);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut steps = child.stdin.take().unwrap();
    let mut results = BufReader::new(child.stdout.take().unwrap()).lines();
    for (step, result) in [
        (
            json!({"op": "allocate", "id": 1, "jobspec": whole_nodes(1)}),
            json!({"status": "allocated", "at": 0, "nodes": ["b"]}),
        ),
        (
            json!({"op": "down", "node": "z"}),
            json!({"status": "error", "line": 3, "error": "no node is named \"z\""}),
        ),
        (
            json!({"op": "reserve", "id": 2, "jobspec": whole_nodes(2)}),
            json!({"status": "reserved", "at": 60, "nodes": ["a", "b"]}),
        ),
        (json!({"op": "cancel", "id": 1}), json!({"status": "ok"})),
    ] {
        write!(steps, "{step}\r\n\n").unwrap();
        assert_eq!(without_micros(&results.next().unwrap().unwrap()), result);
    }
    drop(steps);
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("line 3: no node"));
}

#[test]
fn match_tries_a_file_of_jobspecs() {
    let folder = tempfile::tempdir().unwrap();
    let jobs = format!("\u{feff}{}---\n{}", whole_nodes(2), whole_nodes(3));
    fs::write(folder.path().join("jobs.yaml"), jobs).unwrap();
    let run =
        |graph: &str| Output::of(sluice_match(&folder, graph).args(["--jobspec", "jobs.yaml"]));
    let results = run(GRAPH).ok();
    let statuses = results
        .lines()
        .map(|line| without_micros(line)["status"].clone());
    assert_eq!(Vec::from_iter(statuses), ["allocated", "unsatisfiable"]);

    let error = run(&GRAPH.replace(r#""target": "2""#, r#""target": "9""#)).err();
    assert!(
        error.contains(r#""graph.json": graph.edges[1]: no vertex"#),
        "{error}"
    );
}

fn client(stack: &Stack, with_certificate: bool) -> GraphsClient<Channel> {
    let read = |name| fs::read_to_string(stack.dir().join("private").join(name)).unwrap();
    let mut tls =
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read("sluice-ca.crt")));
    if with_certificate {
        tls = tls.identity(Identity::from_pem(read("queue.crt"), read("queue.key")));
    }
    let endpoint = Endpoint::from_shared(format!("https://127.0.0.1:{}", read("matcher.port")));
    GraphsClient::new(endpoint.unwrap().tls_config(tls).unwrap().connect_lazy())
}

fn load(graph: &str, jgf: &str) -> v1::LoadGraphRequest {
    v1::LoadGraphRequest {
        graph: graph.into(),
        jgf: jgf.into(),
        policy: MatchPolicy::Hinode.into(),
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, part: &str) {
    let status = outcome.unwrap_err();
    assert!(
        status.code() == code && status.message().contains(part),
        "{status:?}"
    );
}

/// One test, since the limit on graphs is the whole matcher's.
#[tokio::test]
async fn the_matcher_serves_every_operation_within_its_limits() {
    let stack = Stack::shared();
    let mut graphs = client(&stack, true);
    assert!(
        client(&stack, false)
            .load_graph(load("g", GRAPH))
            .await
            .is_err()
    );
    let loaded = graphs
        .load_graph(load("g", GRAPH))
        .await
        .unwrap()
        .into_inner();
    assert_eq!((loaded.vertices, loaded.nodes), (3, 2));

    check_operations(&mut graphs).await;
    check_refusals(&mut graphs).await;

    let delete = || v1::DeleteGraphRequest { graph: "g".into() };
    graphs.delete_graph(delete()).await.unwrap();
    assert_refused(
        graphs.delete_graph(delete()).await,
        Code::NotFound,
        "no graph",
    );
    graphs.load_graph(load("ninth", GRAPH)).await.unwrap();
}

fn allocate(job_id: u64, nodes: u32) -> v1::AllocateRequest {
    v1::AllocateRequest {
        graph: "g".into(),
        job_id,
        jobspec: whole_nodes(nodes),
    }
}

async fn check_operations(graphs: &mut GraphsClient<Channel>) {
    let graph = || "g".to_owned();
    let result = |status: MatchStatus, at_seconds, nodes: &[&str]| {
        let nodes = nodes.iter().map(|&name| name.into()).collect();
        Some(v1::MatchResult {
            status: status.into(),
            at_seconds,
            nodes,
        })
    };
    let first = graphs.allocate(allocate(1, 1)).await.unwrap().into_inner();
    assert_eq!(first.result, result(MatchStatus::Allocated, 0, &["b"]));
    let reserve = v1::AllocateOrReserveRequest {
        graph: graph(),
        job_id: 2,
        jobspec: whole_nodes(2),
    };
    let second = graphs
        .allocate_or_reserve(reserve)
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        second.result,
        result(MatchStatus::Reserved, 60, &["a", "b"])
    );

    graphs
        .mark_node_down(v1::MarkNodeDownRequest {
            graph: graph(),
            node: "a".into(),
        })
        .await
        .unwrap();
    let third = graphs.allocate(allocate(3, 1)).await.unwrap().into_inner();
    assert_eq!(third.result, result(MatchStatus::Busy, 0, &[]));
    for (nodes, expected) in [(2, true), (3, false)] {
        let request = v1::CheckSatisfiabilityRequest {
            graph: graph(),
            jobspec: whole_nodes(nodes),
        };
        let answer = graphs
            .check_satisfiability(request)
            .await
            .unwrap()
            .into_inner();
        assert_eq!(answer.satisfiable, expected);
    }

    graphs
        .mark_node_up(v1::MarkNodeUpRequest {
            graph: graph(),
            node: "a".into(),
        })
        .await
        .unwrap();
    graphs
        .cancel_booking(v1::CancelBookingRequest {
            graph: graph(),
            job_id: 1,
        })
        .await
        .unwrap();
    let fourth = graphs.allocate(allocate(4, 2)).await.unwrap().into_inner();
    assert_eq!(
        fourth.result,
        result(MatchStatus::Allocated, 0, &["a", "b"])
    );
}

async fn check_refusals(graphs: &mut GraphsClient<Channel>) {
    assert_refused(
        graphs.allocate(allocate(4, 1)).await,
        Code::AlreadyExists,
        "job 4",
    );
    assert_refused(
        graphs.allocate(allocate(5, 0)).await,
        Code::InvalidArgument,
        "jobspec: resources[0].count",
    );
    let cancel = v1::CancelBookingRequest {
        graph: "g".into(),
        job_id: 5,
    };
    assert_refused(graphs.cancel_booking(cancel).await, Code::NotFound, "job 5");
    assert_refused(
        graphs.load_graph(load("g", GRAPH)).await,
        Code::AlreadyExists,
        "already named",
    );
    assert_refused(
        graphs.load_graph(load("", GRAPH)).await,
        Code::InvalidArgument,
        "graph: ",
    );
    assert_refused(
        graphs.load_graph(load("h", "{\n[")).await,
        Code::InvalidArgument,
        "line 2",
    );

    // Larger than gRPC's default limit on a message.
    graphs
        .load_graph(load("2", &format!("{GRAPH}{}", " ".repeat(5 << 20))))
        .await
        .unwrap();
    for name in 3..=8 {
        graphs
            .load_graph(load(&name.to_string(), GRAPH))
            .await
            .unwrap();
    }
    assert_refused(
        graphs.load_graph(load("ninth", GRAPH)).await,
        Code::ResourceExhausted,
        "8 graphs",
    );
}
