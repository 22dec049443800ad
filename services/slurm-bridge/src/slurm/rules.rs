//! What `scontrol show config` and `scontrol show federation` print.

use super::pace::Rate;

/// What the site has set, as far as it changes how Slurm is spoken to, or what can be foreseen.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Rules {
    /// Absent if users may call as often as they like.
    pub(super) rate: Option<Rate>,
    /// This cluster's name, if it is one of a federation.
    pub(super) federated_as: Option<String>,
    /// The year of its version, such as 24.
    pub(super) year: Option<u32>,
    /// This cluster's name, if it has a database of accounts.
    pub(super) accounted_as: Option<String>,
    pub(super) enforces_associations: bool,
    /// Whether a plugin may change a job as it is submitted.
    pub(super) has_filter: bool,
    pub(super) hides_reservations: bool,
}

impl Rules {
    pub(super) fn parse(config: &str, federation: &str) -> Self {
        let setting = |name: &str| {
            let mut settings = config.lines().filter_map(|line| line.split_once('='));
            let found = settings.find(|(key, _)| key.trim() == name);
            found.map(|(_, value)| value.trim())
        };
        let is_federated = federation.lines().any(|line| line.starts_with("Self:"));
        let says = |name, word| setting(name).is_some_and(|value| value.contains(word));
        let is_set = |name| setting(name).is_some_and(|value| !["", "(null)"].contains(&value));
        let has_database = says("AccountingStorageType", "slurmdbd");
        Self {
            year: setting("SLURM_VERSION").and_then(|it| it.split('.').next()?.parse().ok()),
            accounted_as: (setting("ClusterName").filter(|_| has_database)).map(str::to_owned),
            enforces_associations: says("AccountingStorageEnforce", "associations"),
            has_filter: is_set("JobSubmitPlugins") || is_set("CliFilterPlugins"),
            hides_reservations: says("PrivateData", "reservations"),
            rate: setting("SlurmctldParameters").and_then(rate),
            federated_as: (setting("ClusterName").filter(|_| is_federated)).map(str::to_owned),
        }
    }
}

fn rate(parameters: &str) -> Option<Rate> {
    let parameters = parameters.to_lowercase();
    let words = || parameters.split(',').map(str::trim);
    let number = |prefix: &str, default: u32| {
        let given = words().find_map(|word| word.strip_prefix(prefix)?.parse().ok());
        given.filter(|&number| number > 0).unwrap_or(default)
    };
    words().any(|word| word == "rl_enable").then(|| Rate {
        bucket: number("rl_bucket_size=", 30),
        refill: number("rl_refill_rate=", 2),
        period_seconds: number("rl_refill_period=", 1),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From Slurm 24.11.5.
    const CONFIG: &str = "ClusterName             = local\n\
                          FederationParameters    = (null)\n\
                          SlurmctldParameters     = rl_enable,rl_bucket_size=40\n\
                          SLURM_VERSION           = 24.11.5\n";

    #[test]
    fn a_rate_is_read_only_if_it_is_enabled() {
        let expected = Rate {
            bucket: 40,
            refill: 2,
            period_seconds: 1,
        };
        assert_eq!(Rules::parse(CONFIG, "").rate, Some(expected));
        let disabled = CONFIG.replace("rl_enable,", "");
        assert_eq!(Rules::parse(&disabled, "").rate, None);
    }

    /// From Slurm 24.11.5.
    #[test]
    fn a_federated_cluster_is_named() {
        let printed =
            "Federation: coast\nSelf:       local:127.0.0.1:36917 ID:1 FedState:ACTIVE Features:\n";
        let rules = Rules::parse(CONFIG, printed);
        assert_eq!(rules.federated_as.as_deref(), Some("local"));
    }
}
