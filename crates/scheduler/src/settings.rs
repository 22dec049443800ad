//! What an operator may choose.

use std::{fmt, str::FromStr, time::Duration};

/// How a [`Scheduler`](crate::Scheduler) orders and places jobs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub backfill: Backfill,
    pub policy: Policy,
    /// How many waiting jobs may hold a reservation. Absent leaves it to `backfill`.
    pub reservation_depth: Option<u32>,
    /// The node labels that make the graph's levels, coarse to fine.
    pub levels: Vec<String>,
    /// How long a job without a limit is expected to run, if nothing has been learned of it.
    pub default_estimate: Duration,
    /// Whether running jobs may be stopped for a higher priority, or to reclaim a guarantee.
    pub preemption: bool,
    /// How long every job is safe from preemption once it has started.
    pub minimum_runtime: Duration,
    /// The longest that disruption budgets and grace periods together delay a guarantee's owner.
    pub reclaim_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            backfill: Backfill::default(),
            policy: Policy::default(),
            reservation_depth: None,
            levels: vec![
                "topology.kubernetes.io/zone".into(),
                "topology.kubernetes.io/rack".into(),
            ],
            default_estimate: Duration::from_secs(3600),
            preemption: true,
            minimum_runtime: Duration::ZERO,
            reclaim_timeout: Duration::from_secs(600),
        }
    }
}

/// A word that names none of the choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{word:?} is not one of {}", .choices.join(", "))]
pub struct UnknownChoice {
    word: String,
    choices: Vec<&'static str>,
}

macro_rules! choices {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$meta])* $variant,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl FromStr for $name {
            type Err = UnknownChoice;

            fn from_str(word: &str) -> Result<Self, UnknownChoice> {
                match word {
                    $($word => Ok(Self::$variant),)*
                    _ => Err(UnknownChoice { word: word.into(), choices: vec![$($word),*] }),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

choices! {
    /// Which jobs may pass one that has to wait.
    Backfill {
        /// None may.
        Fcfs = "fcfs",
        /// The first that waits gets a reservation; the rest may fill in around it, oldest first.
        Easy = "easy",
        /// As `Easy`, but filling in shortest first.
        EasySjbf = "easy-sjbf",
        /// Every job that waits gets a reservation, up to 256 of them.
        Conservative = "conservative",
        /// Smallest area first, until a job is a day old. A reservation, once given, is kept.
        SmallFirst = "small-first",
        /// Ranks jobs by how long like jobs ran, and lets them borrow reserved room on that
        /// evidence where no time is promised. With nothing learned, it is `EasySjbf`.
        #[default]
        Learned = "learned",
    }
}

choices! {
    /// Which of the places that fit is taken.
    Policy {
        /// Whichever is found soonest.
        First = "first",
        /// The lowest ids, at every level.
        LoNode = "lonode",
        /// The highest ids, at every level.
        HiNode = "hinode",
        /// As `LoNode`.
        Low = "low",
        /// As `HiNode`.
        High = "high",
        /// Nodes already in use first, and nodes with devices that the job does not need last.
        #[default]
        Pack = "pack",
        /// The emptiest nodes first.
        Spread = "spread",
    }
}
