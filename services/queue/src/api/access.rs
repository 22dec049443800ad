//! Who a caller is and what they may do, as Kubernetes says through a controller.

mod token;
mod verb;

use std::{
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter, clock::Clock};
use hashlink::LruCache;
use sluice_proto::{
    internal::{Identity, ReviewRequest, ReviewResponse, access_client::AccessClient},
    v1::Job,
};
use tokio::sync::Mutex;
use tonic::Status;

pub(super) use self::{token::Token, verb::Verb};
use super::{controllers::Controllers, errors::exhausted, memo::Memo};

/// How long a revoked right may still be used. Kubernetes' own delegating servers allow as much.
const KEEP_ALLOWED: Duration = Duration::from_secs(10);
/// How long a refusal is remembered. It is short, so that a right works almost as soon as it is granted.
const KEEP_REFUSED: Duration = Duration::from_secs(1);
const MOST_REMEMBERED: usize = 4096;
const REVIEW_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(PartialEq, Eq, Hash)]
struct Question {
    token_hash: [u8; 32],
    verb: Verb,
    namespace: Option<String>,
    /// Absent for home.
    cluster: Option<String>,
}

pub(super) struct Access {
    controllers: Arc<Controllers>,
    answers: Memo<Question, Result<ReviewResponse, Status>>,
    /// Tokens that were good, and when they were last found so.
    good: Mutex<LruCache<[u8; 32], Instant>>,
    rate: NonZeroU32,
    rates: DefaultKeyedRateLimiter<String>,
}

/// In each method, no namespace means all of them, and a bad token is UNAUTHENTICATED.
impl Access {
    pub(super) fn new(controllers: Arc<Controllers>, rate: NonZeroU32) -> Self {
        Self {
            good: Mutex::new(LruCache::new(MOST_REMEMBERED)),
            rate,
            rates: RateLimiter::keyed(
                Quota::per_second(rate).allow_burst(rate.saturating_add(rate.get())),
            ),
            controllers,
            answers: Memo::new(MOST_REMEMBERED),
        }
    }

    /// Requires only that the token is good, or was so lately.
    pub(super) async fn know(&self, token: &Token) -> Result<(), Status> {
        let checked = self.good.lock().await.get(&token.hash()).copied();
        match checked.is_some_and(|at| at.elapsed() < 2 * KEEP_ALLOWED) {
            true => Ok(()),
            false => self.identify(token).await.map(drop),
        }
    }

    fn count(&self, token: &Token, user: &String) -> Result<(), Status> {
        if !token.mark_counted() {
            return Ok(());
        }
        if self.rates.len() > MOST_REMEMBERED {
            self.rates.retain_recent();
        }
        self.rates.check_key(user).map_err(|until| {
            let message = format!(
                "{user:?} may make {} calls a second; slow down, or use batches",
                self.rate
            );
            exhausted(message, until.wait_time_from(self.rates.clock().now()))
        })
    }

    pub(super) async fn allows(
        &self,
        token: &Token,
        verb: Verb,
        namespace: Option<&str>,
    ) -> Result<bool, Status> {
        Ok(self.authenticate(token, verb, namespace).await?.allowed)
    }

    pub(super) async fn require(
        &self,
        token: &Token,
        verb: Verb,
        namespace: Option<&str>,
    ) -> Result<Identity, Status> {
        let review = self.authenticate(token, verb, namespace).await?;
        if review.allowed {
            return Ok(review.identity.unwrap_or_default());
        }
        let place = namespace.map_or("all namespaces".into(), |name| {
            format!("the namespace {name}")
        });
        if verb == Verb::ReadLogs {
            return Err(Status::permission_denied(format!(
                "{:?} may not read logs in {place}: that takes the right to get pods/log there",
                review.user
            )));
        }
        let action = match verb {
            Verb::Create => "submit",
            Verb::Delete => "control",
            other => other.as_str(),
        };
        let (user, verb) = (review.user, verb.as_str());
        Err(Status::permission_denied(format!(
            "{user:?} may not {action} jobs in {place}: that takes the right to {verb} pods there"
        )))
    }

    /// What another cluster says. The caller must have the same right at home, which is not checked here.
    pub(super) async fn allows_in(
        &self,
        cluster: &str,
        token: &Token,
        verb: Verb,
        namespace: &str,
    ) -> Result<bool, Status> {
        if cluster == self.controllers.home_cluster {
            return Ok(true);
        }
        let identity = self
            .authenticate(token, verb, Some(namespace))
            .await?
            .identity;
        let remote = Some((cluster, identity.unwrap_or_default()));
        Ok(self
            .review(token, verb, Some(namespace), remote)
            .await?
            .allowed)
    }

    /// As [`Self::allows_in`], for a job. One that came through this API is home's to authorise, wherever it runs.
    pub(super) async fn allows_for(
        &self,
        job: &Job,
        token: &Token,
        verb: Verb,
    ) -> Result<bool, Status> {
        Ok((job.from_api && verb != Verb::ReadLogs)
            || self
                .allows_in(&job.cluster, token, verb, &job.namespace)
                .await?)
    }

    /// Requires the right both at home and in the job's cluster.
    pub(super) async fn require_for(
        &self,
        job: &Job,
        token: &Token,
        verb: Verb,
    ) -> Result<Identity, Status> {
        let caller = self.require(token, verb, Some(&job.namespace)).await?;
        match self.allows_for(job, token, verb).await? {
            true => Ok(caller),
            false => Err(verb.refusal_in(&job.cluster, &caller.name, &job.namespace)),
        }
    }

    /// Requires a right to Queues in order to do `action`, and returns the caller's name.
    pub(super) async fn cluster_wide(
        &self,
        token: &Token,
        verb: Verb,
        action: &str,
    ) -> Result<String, Status> {
        let review = self.authenticate(token, verb, None).await?;
        match review.allowed {
            true => Ok(review.user),
            false => Err(verb.refusal(&review.user, action)),
        }
    }

    /// The caller's name, and whether they are an operator.
    pub(super) async fn identify(&self, token: &Token) -> Result<(String, bool), Status> {
        let review = self.authenticate(token, Verb::Operate, None).await?;
        Ok((review.user, review.allowed))
    }

    async fn authenticate(
        &self,
        token: &Token,
        verb: Verb,
        namespace: Option<&str>,
    ) -> Result<ReviewResponse, Status> {
        let review = self.review(token, verb, namespace, None).await?;
        if !review.authenticated {
            return Err(Status::unauthenticated(
                "Kubernetes does not accept the token; it may have expired",
            ));
        }
        self.count(token, &review.user)?;
        Ok(review)
    }

    async fn review(
        &self,
        token: &Token,
        verb: Verb,
        namespace: Option<&str>,
        remote: Option<(&str, Identity)>,
    ) -> Result<ReviewResponse, Status> {
        let question = Question {
            token_hash: token.hash(),
            verb,
            namespace: namespace.map(str::to_owned),
            cluster: remote.as_ref().map(|(cluster, _)| (*cluster).into()),
        };
        let ask = async {
            let asked = Instant::now();
            let review = self.ask(token, verb, namespace, remote).await;
            let expires = match &review {
                Ok(review) if review.allowed => asked + KEEP_ALLOWED,
                Ok(_) => asked + KEEP_REFUSED,
                Err(_) => asked,
            };
            (review, expires)
        };
        self.answers.get(question, ask).await
    }

    /// The token goes to no cluster but home.
    async fn ask(
        &self,
        token: &Token,
        verb: Verb,
        namespace: Option<&str>,
        remote: Option<(&str, Identity)>,
    ) -> Result<ReviewResponse, Status> {
        let (cluster, identity) = remote.unzip();
        let request = ReviewRequest {
            token: cluster.map_or(token.secret(), |_| "").into(),
            identity,
            namespace: namespace.unwrap_or_default().into(),
            verb: verb.as_str().to_owned(),
            resource: verb.resource().to_owned(),
            subresource: match verb {
                Verb::ReadLogs => "log".into(),
                _ => String::new(),
            },
        };
        let channel = self
            .controllers
            .of(cluster.unwrap_or(&self.controllers.home_cluster))
            .await?;
        let mut controller = AccessClient::new(channel);
        let review = tokio::time::timeout(REVIEW_TIMEOUT, controller.review(request))
            .await
            .unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer in time")))
            .map_err(|status| {
                tracing::warn!(
                    error = status.message(),
                    "the controller did not review a caller"
                );
                Status::unavailable("the token cannot be checked with Kubernetes now; try again")
            })?
            .into_inner();
        if review.authenticated && cluster.is_none() {
            self.good.lock().await.insert(token.hash(), Instant::now());
        }
        Ok(review)
    }
}
