//! Which jobs a partition never starts, though `sbatch` takes them and `--test-only` finds no fault.
//!
//! Slurm holds a job to its partition's accounts, QOSs and time limit only when it comes to start it.
//! This follows its rules for that, and gives no verdict where it lacks a fact. `AllowGroups` needs
//! no rule: `sinfo` hides a partition from users outside its groups, so it is not offered as a pool.

use std::iter::successors;

use super::{parse_duration, rules::Rules};

/// The first year whose Slurm counts an account's ancestors, and only if it enforces associations.
const HIERARCHICAL_SINCE: u32 = 23;
/// The account above all others.
const ROOT: &str = "root";
/// The QOS of a job whose association has several, and no default.
const USUAL_QOS: &str = "normal";
/// Bounds the walk up a tree of accounts that has a loop.
const DEEPEST_ACCOUNT: usize = 100;

/// What `sacctmgr` prints, with `|` between the columns. Each is empty if it could not be read.
#[derive(Default)]
pub(super) struct Accounting {
    /// Name and flags.
    pub(super) qos: String,
    /// Account, partition, default QOS and all QOSs, of the bridge's user.
    pub(super) associations: String,
    /// Account and parent.
    pub(super) accounts: String,
}

/// One partition's.
pub(crate) struct Policy {
    rules: Rules,
    /// What `scontrol --oneliner show partition` prints.
    partition: String,
    accounting: Accounting,
}

/// What a job asks of a partition.
#[derive(Clone, Copy)]
pub(crate) struct Asked<'a> {
    pub(crate) account: &'a str,
    /// The value of `--qos`, which may be a list.
    pub(crate) qos: Option<&'a str>,
    pub(crate) seconds: Option<u64>,
}

/// The other columns of the first row that begins with these.
fn row<'a>(table: &'a str, key: &[&str]) -> Option<Vec<&'a str>> {
    table.lines().find_map(|line| {
        let mut columns = line.split('|');
        let is_next = |word: &&str| {
            columns
                .next()
                .is_some_and(|it| it.eq_ignore_ascii_case(word))
        };
        key.iter().all(is_next).then(|| columns.collect())
    })
}

fn lists(list: &str, name: &str) -> bool {
    list.split(',').any(|it| it.eq_ignore_ascii_case(name))
}

impl Policy {
    pub(super) fn new(rules: Rules, partition: String, accounting: Accounting) -> Self {
        Self {
            rules,
            partition,
            accounting,
        }
    }

    /// Why the job would never start. Absent if it would, or if that is not known.
    pub(crate) fn refusal(&self, asked: Asked) -> Option<String> {
        // It could give the job another account, QOS, limit or partition.
        if self.rules.has_filter {
            return None;
        }
        let name = self.setting("PartitionName")?;
        let qos = self.qos_of(asked, name);
        let why = self.refuses_account(asked.account, name);
        let why = why.or_else(|| self.refuses_qos(qos?));
        let why = why.or_else(|| self.refuses_time(asked.seconds?, qos))?;
        Some(format!("Partition {name} {why}"))
    }

    /// Absent for `ALL`.
    fn setting(&self, key: &str) -> Option<&str> {
        let mut settings = self.partition.split_whitespace();
        let value = settings.find_map(|it| it.strip_prefix(key)?.strip_prefix('='));
        value.filter(|value| *value != "ALL")
    }

    /// The default QOS, and all the QOSs, that the bridge's user has with an account.
    fn association(&self, account: &str, partition: &str) -> Option<(&str, &str)> {
        let table = &self.accounting.associations;
        let found = row(table, &[account, partition]).or_else(|| row(table, &[account, ""]))?;
        Some((found.first()?, found.get(1)?))
    }

    fn qos_of<'a>(&'a self, asked: Asked<'a>, partition: &str) -> Option<&'a str> {
        // Without a database there is no QOS, and `--qos` is ignored.
        self.rules.accounted_as.as_ref()?;
        asked.qos.or_else(|| {
            Some(match self.association(asked.account, partition)? {
                ("", only) if !only.is_empty() && !only.contains(',') => only,
                ("", _) => USUAL_QOS,
                (default, _) => default,
            })
        })
    }

    fn refuses_account(&self, account: &str, partition: &str) -> Option<String> {
        let is_hierarchical = self.rules.year? >= HIERARCHICAL_SINCE;
        let allowed = self.setting("AllowAccounts");
        if is_hierarchical && !self.rules.enforces_associations {
            return None;
        } else if self.rules.accounted_as.is_none() {
            return allowed.map(|allowed| {
                format!("allows only the accounts {allowed}. This Slurm has no accounting database, so no job has an account; remove AllowAccounts, or run slurmdbd")
            });
        }
        self.association(account, partition)?;
        let parent = |&account: &&str| {
            let parent = *row(&self.accounting.accounts, &[account])?.first()?;
            (is_hierarchical && !parent.is_empty()).then_some(parent)
        };
        let names = Vec::from_iter(successors(Some(account), parent).take(DEEPEST_ACCOUNT));
        let are_all_known = !is_hierarchical || names.last() == Some(&ROOT);
        let has_any = |list: &str| names.iter().any(|name| lists(list, name));
        match (allowed, self.setting("DenyAccounts")) {
            (Some(allowed), _) => (are_all_known && !has_any(allowed)).then(|| {
                format!("allows only the accounts {allowed}, and this namespace's is {account}")
            }),
            (None, denied) => {
                has_any(denied?).then(|| format!("denies this namespace's account, {account}"))
            }
        }
    }

    fn refuses_qos(&self, qos: &str) -> Option<String> {
        let mut choices = qos.split(',');
        match (self.setting("AllowQos"), self.setting("DenyQos")) {
            (Some(allowed), _) => (!choices.any(|it| lists(allowed, it)))
                .then(|| format!("allows only the QOS {allowed}, and the job's is {qos}")),
            (None, Some(denied)) => (choices.all(|it| lists(denied, it)))
                .then(|| format!("denies the job's QOS, {qos}")),
            (None, None) => None,
        }
    }

    fn refuses_time(&self, seconds: u64, qos: Option<&str>) -> Option<String> {
        let most = parse_duration(self.setting("MaxTime")?).filter(|most| seconds > *most)?;
        let keeps_limit = |qos| {
            let flags = row(&self.accounting.qos, &[qos]).and_then(|it| it.first().copied());
            flags.is_some_and(|flags| !lists(flags, "PartitionTimeLimit"))
        };
        let holds = self.rules.accounted_as.is_none() || qos?.split(',').all(keeps_limit);
        let (most, minutes) = (most / 60, seconds.div_ceil(60));
        holds.then(|| format!("allows {most} minutes, but the job's time limit is {minutes}; ask for less, or ask the site for a QOS with the flag PartitionTimeLimit"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Asked = Asked {
        account: "phys",
        qos: None,
        seconds: Some(1200),
    };

    /// The tables are as Slurm 22.05.8 printed them. `config` comes before its settings, and so wins.
    fn policy(config: &str, partition: &str) -> Policy {
        let config = format!(
            "{config}\nAccountingStorageEnforce = associations,qos\nClusterName = lab\n\
             AccountingStorageType = accounting_storage/slurmdbd\nJobSubmitPlugins = (null)\n\
             SLURM_VERSION = 22.05.8\n"
        );
        let accounting = Accounting {
            qos: "normal|\nlong|DenyOnLimit,PartitionTimeLimit\n".into(),
            associations: "bio||long|long\nphys|||long,normal\nroot|||normal\n".into(),
            accounts: "root|\nbio|root\nsci|root\nphys|sci\n".into(),
        };
        let partition =
            format!("PartitionName=p {partition} AllowQos=ALL QoS=N/A MaxTime=UNLIMITED");
        Policy::new(Rules::parse(&config, ""), partition, accounting)
    }

    /// The first two verdicts of each row are what Slurm 22.05.8 did. The others are from its source.
    #[test]
    fn a_partitions_lists_are_enforced_as_each_version_does() {
        let sites = [
            "",
            "AccountingStorageType = accounting_storage/none",
            "SLURM_VERSION = 24.11.5",
            "SLURM_VERSION = 24.11.5\nAccountingStorageEnforce = none\nAccountingStorageType = (null)",
        ];
        for (partition, expected) in [
            ("AllowAccounts=ALL", [false, false, false, false]),
            ("AllowAccounts=phys", [false, true, false, false]),
            ("AllowAccounts=sci", [true, true, false, false]),
            ("AllowAccounts=bio", [true, true, true, false]),
            ("DenyAccounts=phys", [true, false, true, false]),
            ("AllowQos=long", [true, false, true, false]),
            ("DenyQos=normal", [true, false, true, false]),
            ("MaxTime=00:10:00", [true, true, true, true]),
        ] {
            let refused = sites.map(|site| policy(site, partition).refusal(PLAIN).is_some());
            assert_eq!(refused, expected, "{partition}");
        }
    }

    #[test]
    fn a_qos_lifts_the_time_limit_only_by_its_flag_and_may_be_the_default() {
        let short = policy("", "MaxTime=00:10:00");
        let refusal = |account, qos| {
            short.refusal(Asked {
                account,
                qos,
                ..PLAIN
            })
        };
        assert!(
            refusal("bio", Some("normal"))
                .unwrap()
                .contains("allows 10 minutes")
        );
        assert_eq!(refusal("phys", Some("long")), None);
        assert_eq!(refusal("bio", None), None);
    }

    #[test]
    fn nothing_is_refused_on_a_guess() {
        let strict = "AllowAccounts=bio AllowQos=long MaxTime=00:10:00";
        assert_eq!(
            policy("JobSubmitPlugins = lua", strict).refusal(PLAIN),
            None
        );
        let mut unread = policy("", strict);
        unread.accounting = Accounting::default();
        assert_eq!(unread.refusal(PLAIN), None);
        let mut hidden = policy(
            "SLURM_VERSION = 24.11.5",
            "AllowAccounts=sci MaxTime=00:10:00",
        );
        (hidden.accounting.accounts, hidden.accounting.qos) = Default::default();
        assert_eq!(hidden.refusal(PLAIN), None);
    }
}
