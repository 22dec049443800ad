//! A job's states and the steps between them.

/// Declares a fieldless enum together with the word that stands for each variant in SQL and output.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident $(= $word:literal)?,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name {
            $($(#[$about])* $variant,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => [$($word,)? stringify!($variant)][0],)*
                }
            }

            pub fn parse(word: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|variant| variant.as_str() == word)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}
pub(crate) use words;

words! {
    State {
        /// Stored, but not yet eligible.
        New = "new",
        /// In the queue.
        Pending = "pending",
        /// With a matcher.
        Dispatched = "dispatched",
        /// Assignments are committed, but its minimum is not yet bound.
        Assumed = "assumed",
        Running = "running",
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

words! {
    /// fluxqueue's coarser view of a state.
    SubmitStatus {
        New = "statusNew",
        Submit = "statusSubmit",
        Error = "statusError",
        Cancel = "statusCancel",
    }
}

impl State {
    pub fn is_waiting(self) -> bool {
        matches!(self, Self::New | Self::Pending | Self::Dispatched)
    }

    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }

    pub fn submit_status(self) -> SubmitStatus {
        match self {
            Self::New => SubmitStatus::New,
            Self::Failed => SubmitStatus::Error,
            Self::Cancelled => SubmitStatus::Cancel,
            _ => SubmitStatus::Submit,
        }
    }

    /// The state machine. The schema enforces the same steps.
    pub fn may_become(self, next: Self) -> bool {
        if self.is_finished() || self == next {
            return false;
        }
        match next {
            Self::Dispatched => self == Self::Pending,
            Self::Assumed => self == Self::Dispatched,
            // A waiting job runs without being assumed when its pods are found already bound.
            Self::Running => true,
            Self::New | Self::Pending | Self::Succeeded | Self::Failed | Self::Cancelled => true,
        }
    }
}
