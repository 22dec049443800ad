//! A general client, which knows the service only by reflection.

use std::process::Command;

use serde_json::{Value, json};

use super::{doors::declared_methods, held};
use crate::harness::{Output, Scope, needs};

#[tokio::test]
async fn grpcurl_lists_describes_and_calls_the_service() {
    if needs::program(&["grpcurl"]).is_none() {
        return;
    }
    let t = Scope::shared().await;
    let job = held(&t, "work").await;
    let grpcurl = |request: Option<Value>, words: &[&str]| {
        let mut command = Command::new("grpcurl");
        command.args(["-cacert", &t.stack.var("SLUICE_CA")]);
        if let Some(request) = request {
            command.env("TOKEN", t.stack.var("SLUICE_TOKEN"));
            command.args([
                "-expand-headers",
                "-rpc-header",
                "authorization: Bearer ${TOKEN}",
            ]);
            command.args(["-d", &request.to_string()]);
        }
        Output::of(command.arg(t.stack.var("SLUICE_ADDR")).args(words))
    };

    assert!(grpcurl(None, &["list"]).ok().contains("sluice.v1.Queue"));
    let methods = grpcurl(None, &["list", "sluice.v1.Queue"]).ok();
    let methods = methods.replace("sluice.v1.Queue.", "");
    assert_eq!(Vec::from_iter(methods.lines()), declared_methods());
    let described = grpcurl(None, &["describe", "sluice.v1.Queue.WatchJobs"]).ok();
    assert!(
        described.contains("stream .sluice.v1.WatchJobsResponse"),
        "{described}"
    );

    let get = |request| grpcurl(Some(request), &["sluice.v1.Queue/GetJob"]);
    let found = get(json!({ "namespace": t.namespace, "name": "work" })).ok();
    let found: Value = serde_json::from_str(&found).unwrap();
    assert_eq!(found["id"], job.id.to_string());
    let refusal = get(json!({ "name": "work" })).err();
    assert!(refusal.contains("InvalidArgument"), "{refusal}");
    assert!(refusal.contains(r#""field": "namespace""#), "{refusal}");
}
