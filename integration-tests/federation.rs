//! Two real control planes, each with a queue replica and a matcher, around one database.

mod clusters;
mod joints;
mod matchers;

use sluice_proto::v1;

use crate::harness::{Launch, Scope};

const CONFIG: &str = "[[controller.pools]]\nname = \"spare\"\nlabels = { kind = \"spare\" }\n";
/// In both clusters.
const NAMESPACE: &str = "lab";

/// Each has one node of four CPUs, in the pool `default` or `away`.
struct Pair {
    home: Scope,
    away: Scope,
}

#[tokio::test]
async fn two_clusters_share_matchers_jobs_and_joint_reservations() {
    let home = Launch::private().await.config(CONFIG).start();
    let away = Launch::out_of_turn().config("").arg("--cluster=away");
    let away = away.arg(format!("--join={}", home.dir().display())).start();
    let pair = Pair {
        home: Scope::named(home, NAMESPACE).await,
        away: Scope::named(away, NAMESPACE).await,
    };
    pair.home.node("h").create().await;
    pair.away.node("a").create().await;
    matchers::run(&pair).await;
    clusters::run(&pair).await;
    joints::across_clusters(&pair).await;
}

impl Pair {
    /// A pod that fills a node.
    fn whole(&self, name: &str, pools: &str) -> v1::Submission {
        let pod = self.home.pod(name).cpu("4").key("pool", pools);
        self.home.submission(pod.manifest())
    }

    /// Tries again while the API is away.
    async fn submit(&self, submission: v1::Submission) {
        let submit = async || self.home.try_submit(submission.clone()).await.is_ok();
        self.home
            .eventually("a submission to be taken", submit)
            .await;
    }

    async fn until_empty(&self) {
        self.home.until_all_closed().await;
        self.home.until_slots(0).await;
    }
}
