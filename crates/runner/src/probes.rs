//! Judges a running container by its probes, by a kubelet's rules.

use std::{future::pending, time::Duration};

use anyhow::anyhow;
use sluice_proto::internal::{PodAction, PodContainer, PodProbe};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};

pub(crate) enum Health {
    /// It has started. If its readiness probe has failed, this says why.
    Unready(Option<String>),
    Ready,
}

/// Why a container must be stopped.
pub(crate) struct Fault {
    pub(crate) message: String,
    /// Absent: the pod's.
    pub(crate) grace: Option<Duration>,
}

/// Tells each verdict on a container that has just begun to run, until there is a fault.
pub(crate) async fn watch(
    spec: &PodContainer,
    began: Instant,
    act: impl AsyncFn(&PodAction) -> anyhow::Result<()>,
    tell: impl Fn(Health),
) -> Fault {
    let prober = |probe| Prober::new(probe, began);
    if let Some(mut startup) = spec.startup_probe.as_ref().map(prober)
        && let Err(error) = startup.verdict(&act).await
    {
        return startup.fault("startup", &error);
    }
    let readiness = async {
        let Some(mut readiness) = spec.readiness_probe.as_ref().map(prober) else {
            tell(Health::Ready);
            return pending().await;
        };
        tell(Health::Unready(None));
        loop {
            tell(match readiness.verdict(&act).await {
                Ok(()) => Health::Ready,
                Err(error) => {
                    Health::Unready(Some(format!("its readiness probe fails: {error:#}")))
                }
            });
        }
    };
    let liveness = async {
        let Some(mut liveness) = spec.liveness_probe.as_ref().map(prober) else {
            return pending().await;
        };
        loop {
            if let Err(error) = liveness.verdict(&act).await {
                return liveness.fault("liveness", &error);
            }
        }
    };
    tokio::select! {
        biased;
        fault = readiness => fault,
        fault = liveness => fault,
    }
}

struct Prober<'a> {
    probe: &'a PodProbe,
    ticks: Interval,
    /// Whether the last try succeeded, and how many in a row went that way.
    streak: (bool, u32),
}

impl<'a> Prober<'a> {
    fn new(probe: &'a PodProbe, began: Instant) -> Self {
        let first = began + seconds(probe.initial_delay_seconds);
        let mut ticks = interval_at(first, seconds(or(probe.period_seconds, 10)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            probe,
            ticks,
            streak: (false, 0),
        }
    }

    /// The next result that has been the same for as many tries as its threshold.
    async fn verdict(
        &mut self,
        act: &impl AsyncFn(&PodAction) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let action = self.probe.action.clone().unwrap_or_default();
        let limit = or(self.probe.timeout_seconds, 1);
        loop {
            self.ticks.tick().await;
            let result = timeout(seconds(limit), act(&action)).await;
            let result = result.unwrap_or_else(|_| Err(anyhow!("it took more than {limit} s")));
            if self.is_verdict(result.is_ok()) {
                return result;
            }
        }
    }

    fn is_verdict(&mut self, passed: bool) -> bool {
        let (last, count) = self.streak;
        let count = if passed == last {
            count.saturating_add(1)
        } else {
            1
        };
        self.streak = (passed, count);
        count
            >= match passed {
                true => or(self.probe.success_threshold, 1),
                false => or(self.probe.failure_threshold, 3),
            }
    }

    fn fault(&self, name: &str, error: &anyhow::Error) -> Fault {
        Fault {
            message: format!("its {name} probe failed: {error:#}"),
            grace: self.probe.grace_period_seconds.map(seconds),
        }
    }
}

fn or(given: u32, default: u32) -> u32 {
    if given == 0 { default } else { given }
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_streak_as_long_as_its_threshold_is_a_verdict() {
        let probe = PodProbe {
            success_threshold: 2,
            ..Default::default()
        };
        let mut prober = Prober::new(&probe, Instant::now());
        let verdict = |sign| {
            if prober.is_verdict(sign == '+') {
                sign
            } else {
                '.'
            }
        };
        let verdicts: String = "+-++--+----".chars().map(verdict).collect();
        assert_eq!(verdicts, "...+.....--");
    }
}
