//! The annotation `slurm.hpk.io/flags`.
//!
//! Every spelling is reduced to `--name=value` before it is checked, and only that form reaches
//! `sbatch`, which therefore cannot read a flag differently.

use serde::Deserialize;

const LONGEST: usize = 8192;

/// sbatch's options that an administrator may allow, written as for getopt: the short name follows
/// a slash, `=` marks a value, and `?` a value that can only be attached.
const OPEN: &str = "acctg-freq= batch= bb= begin/b= comment= constraint/C= contiguous core-spec/S= \
    cores-per-socket= cpu-freq= deadline= delay-boot= dependency/d= exclude/x= exclusive? \
    extra-node-info/B= gpu-freq= gres= gres-flags= hint= kill-on-invalid-dep= licenses/L= \
    mail-type= mail-user= mcs-label= mem-bind= network= nice? nodelist/w= oversubscribe/s power= \
    prefer= priority= profile= qos/q= reboot reservation= sockets-per-node= spread-job switches= \
    thread-spec= threads-per-core= time/t= tmp= use-min-nodes wait-all-nodes= wckey=";

/// Those that would undo the bridge's own, or act on the login node.
const RESERVED: &str = "account/A= array/a= bbf= chdir/D= cluster-constraint= clusters/M= \
    container= cpus-per-gpu= cpus-per-task/c= distribution/m= error/e= export= export-file= \
    get-user-env? gid= gpu-bind= gpus/G= gpus-per-node= gpus-per-socket= gpus-per-task= help/h \
    hold/H ignore-pbs input/i= job-name/J= mem= mem-per-cpu= mem-per-gpu= mincpus= no-kill/k? \
    no-requeue nodefile/F= nodes/N= ntasks/n= ntasks-per-core= ntasks-per-gpu= ntasks-per-node= \
    ntasks-per-socket= open-mode= output/o= overcommit/O parsable partition/p= propagate? quiet/Q \
    requeue signal= test-only time-min= uid= usage verbose/v version/V wait/W wrap=";

/// These only narrow where and when a job runs, so they win nothing that quota does not count.
const SAFE: &str =
    "begin comment constraint contiguous deadline exclude nodelist prefer switches time tmp";

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Nothing,
    Value,
    AttachedValue,
}

#[derive(Clone, Copy)]
struct Known {
    name: &'static str,
    short: Option<char>,
    takes: Takes,
    reserved: bool,
}

fn known() -> impl Iterator<Item = Known> {
    let read = |word: &'static str, reserved| {
        let takes = match word.chars().last() {
            Some('=') => Takes::Value,
            Some('?') => Takes::AttachedValue,
            _ => Takes::Nothing,
        };
        let names = word.trim_end_matches(['=', '?']);
        let (name, short) = names.split_once('/').unwrap_or((names, ""));
        Known {
            name,
            short: short.chars().next(),
            takes,
            reserved,
        }
    };
    let open = OPEN.split(' ').map(move |word| read(word, false));
    open.chain(RESERVED.split(' ').map(move |word| read(word, true)))
}

/// A long name, or any beginning that only one has.
fn by_name(name: &str) -> Result<Known, String> {
    if let Some(exact) = known().find(|option| option.name == name) {
        return Ok(exact);
    }
    let mut matches = known().filter(|option| option.name.starts_with(name));
    match (matches.next(), matches.next()) {
        (Some(only), None) => Ok(only),
        (Some(one), Some(other)) => Err(format!(
            "--{name} could be --{} or --{}: write it in full",
            one.name, other.name
        )),
        (None, _) => Err(format!("--{name} is not an option of sbatch")),
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Flag {
    pub(crate) name: &'static str,
    pub(crate) value: Option<String>,
}

impl Flag {
    pub(crate) fn argument(&self) -> String {
        match &self.value {
            Some(value) => format!("--{}={value}", self.name),
            None => format!("--{}", self.name),
        }
    }
}

/// The administrator's allow-list, by long name.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub(crate) struct Allowed(Vec<&'static str>);

impl Default for Allowed {
    fn default() -> Self {
        Self(SAFE.split(' ').collect())
    }
}

impl TryFrom<Vec<String>> for Allowed {
    type Error = String;

    fn try_from(names: Vec<String>) -> Result<Self, String> {
        let allow = |name: &String| match by_name(name.trim_start_matches('-'))? {
            option if option.reserved => Err(format!(
                "--{} cannot be allowed, since the bridge decides it",
                option.name
            )),
            option => Ok(option.name),
        };
        names.iter().map(allow).collect::<Result<_, _>>().map(Self)
    }
}

impl Allowed {
    /// The flags in `text`, or what is wrong with the first bad one.
    pub(crate) fn parse(&self, text: &str) -> Result<Vec<Flag>, String> {
        if text.len() > LONGEST {
            return Err(format!("it is longer than {LONGEST} bytes"));
        }
        let words = shlex::split(&text.replace("\r\n", "\n"));
        let mut words = words.ok_or("a quotation is not closed")?.into_iter();
        let mut flags = Vec::new();
        while let Some(word) = words.next() {
            for (option, attached) in options_in(&word)? {
                self.permit(option)?;
                flags.push(complete(option, attached, &mut words)?);
            }
        }
        Ok(flags)
    }

    fn permit(&self, Known { name, reserved, .. }: Known) -> Result<(), String> {
        if reserved {
            return Err(format!(
                "--{name} is decided by Sluice, from the pods, their pool and their namespace"
            ));
        }
        if self.0.contains(&name) {
            return Ok(());
        }
        Err(format!(
            "--{name} is not allowed; slurm_bridge.flags allows [{}]",
            self.0.join(", ")
        ))
    }
}

/// The options that one word names, each with the value attached to it.
fn options_in(word: &str) -> Result<Vec<(Known, Option<&str>)>, String> {
    let stray = || format!("{word:?} is not a flag; write such as --constraint=fast");
    let letters = word
        .strip_prefix('-')
        .filter(|_| !["-", "--"].contains(&word));
    let letters = letters.ok_or_else(stray)?;
    if let Some(long) = letters.strip_prefix('-') {
        let split = long.split_once('=');
        let (name, value) = split.map_or((long, None), |(name, value)| (name, Some(value)));
        return Ok(vec![(by_name(name)?, value)]);
    }
    let (mut options, mut letters) = (Vec::new(), letters.chars());
    while let Some(letter) = letters.next() {
        let option = known().find(|option| option.short == Some(letter));
        let option = option.ok_or_else(|| format!("-{letter} is not an option of sbatch"))?;
        if option.takes != Takes::Nothing {
            let rest = Some(letters.as_str()).filter(|rest| !rest.is_empty());
            options.push((option, rest));
            break;
        }
        options.push((option, None));
    }
    Ok(options)
}

fn complete(
    Known { name, takes, .. }: Known,
    attached: Option<&str>,
    words: &mut impl Iterator<Item = String>,
) -> Result<Flag, String> {
    let value = match (takes, attached) {
        (Takes::Nothing, Some(_)) => return Err(format!("--{name} takes no value")),
        (Takes::Value, None) => Some(words.next().ok_or(format!("--{name} needs a value"))?),
        (_, attached) => attached.map(str::to_owned),
    };
    let text = value.as_deref().unwrap_or_default();
    if text.contains(char::is_control) {
        return Err(format!("the value of --{name} has a control character"));
    }
    // With a slash, sbatch would read that file on the login node.
    if ["nodelist", "exclude"].contains(&name) && text.contains('/') {
        return Err(format!("--{name} takes the names of nodes, not a file"));
    }
    Ok(Flag { name, value })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(text: &str) -> Result<Vec<String>, String> {
        let flags = Allowed::default().parse(text)?;
        Ok(flags.iter().map(Flag::argument).collect())
    }

    #[test]
    fn every_spelling_is_the_same_flag() {
        for text in [
            "--constraint=a&b",
            "--constraint 'a&b'",
            "--constr \"a&b\"",
            "-Ca\\&b",
            "\r\n -C a&b\r\n",
        ] {
            assert_eq!(parse(text).unwrap(), ["--constraint=a&b"], "{text}");
        }
        let allowed = Allowed::try_from(vec!["oversubscribe".into(), "--qos".into()]).unwrap();
        let flags = allowed.parse("-sqhigh").unwrap();
        let arguments: Vec<_> = flags.iter().map(Flag::argument).collect();
        assert_eq!(arguments, ["--oversubscribe", "--qos=high"]);
    }

    #[test]
    fn a_bad_flag_is_refused_by_name() {
        for (text, told) in [
            ("--outp=x", "--output is decided by Sluice"),
            ("-N2", "--nodes is decided by Sluice"),
            ("--qos high", "--qos is not allowed"),
            ("--co x", "write it in full"),
            ("--colour", "--colour is not an option"),
            ("--time", "--time needs a value"),
            ("--contiguous=1", "takes no value"),
            ("--time 1 : --time 2", "\":\" is not a flag"),
            ("--comment 'a\nb'", "control character"),
            ("-w ./nodes", "not a file"),
            ("--comment 'a", "not closed"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(told), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn only_allowed_flags_come_out(text in r#"(--comment|--ti|-[a-zA-Z]|[ ='"\\:é-]|wrap){0,8}"#) {
            for flag in Allowed::default().parse(&text).unwrap_or_default() {
                prop_assert!(SAFE.split(' ').any(|name| name == flag.name));
            }
        }
    }

    #[test]
    fn fuzz_flags() {
        let samples = [
            "--constr 'a&b' -t 10 --contiguous",
            "-wn[1-2] --comment=\"a b\"",
        ];
        sluice_fuzz::text(&samples, |text| {
            let Ok(arguments) = parse(text) else {
                return false;
            };
            let again = shlex::try_join(arguments.iter().map(String::as_str)).unwrap();
            assert!(again.len() > LONGEST || parse(&again) == Ok(arguments));
            true
        });
    }
}
