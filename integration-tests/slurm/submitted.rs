//! Jobs that come by gRPC run on Slurm as any others do.

use super::{OBEDIENT, Site};
use crate::{harness::State, submit::until_no_pods};

pub(super) async fn run(site: &Site) {
    let t = &site.t;
    let script = "echo $SLUICE_ROLE-$SLUICE_ROLE_INDEX > /disk/submitted-$SLUICE_ROLE_INDEX";
    let gang = t.gang(
        "by-grpc",
        &[("crew", 2, site.pod("any", script).manifest())],
    );
    t.try_submit(gang).await.unwrap();
    let joint = sluice_proto::v1::BatchSubmitJobsRequest {
        submissions: vec![t.submission(site.pod("party", "true").manifest())],
        joint: Some(Default::default()),
        ..Default::default()
    };
    let refusal = t.queue_api().batch_submit_jobs(joint).await.unwrap_err();
    assert!(
        refusal.message().contains("a Slurm pool cannot hold"),
        "{refusal:?}"
    );
    t.kubectl(&["cordon", "sim-1"]).ok();
    t.submit(
        site.pod("either", "true")
            .key("pool", "default,slurm")
            .manifest(),
    )
    .await;
    assert_eq!(
        t.until_state("either", State::Succeeded).await.pool,
        "slurm"
    );
    t.kubectl(&["uncordon", "sim-1"]).ok();
    let failing = t
        .submit(site.pod("grpc-fails", "echo oh no; exit 7").manifest())
        .await;
    t.submit(site.pod("grpc-cancelled", OBEDIENT).manifest())
        .await;

    assert_eq!(
        t.until_state("by-grpc", State::Succeeded).await.pool,
        "slurm"
    );
    assert_eq!(site.written("submitted-1"), "crew-1\n");
    t.until_state("grpc-fails", State::Failed).await;
    let code =
        sqlx::query_scalar("select exit_code from dashboard.jobs where id = $1").bind(failing);
    assert_eq!(code.fetch_one(&t.database).await.ok(), Some(7));
    assert_eq!(t.sluice(&["logs", "grpc-fails"]).ok(), "oh no\n");
    t.until_state("grpc-cancelled", State::Running).await;
    t.cancel("grpc-cancelled").await.unwrap();
    until_no_pods(t, "grpc-cancelled").await;
}
