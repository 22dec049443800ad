//! A container's environment and command line, by Kubernetes' rules.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::ensure;
use sluice_proto::internal::{EnvEntry, PodContainer, env_entry::Value};

use crate::sif::ImageConfig;

pub(crate) type Variables = BTreeMap<String, Vec<u8>>;

/// Linux passes no longer argument or variable to a program.
const MAX_BYTES: usize = 128 * 1024;

/// Replaces `$(NAME)` where the name is known, and `$$` by `$`. Results are not expanded again.
pub(crate) fn expand(text: &str, variables: &Variables) -> anyhow::Result<Vec<u8>> {
    let mut out = Vec::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        out.extend(before.bytes());
        rest = match after
            .strip_prefix('(')
            .and_then(|inner| inner.split_once(')'))
        {
            Some((name, tail)) => {
                match variables.get(name) {
                    Some(value) => out.extend(value),
                    None => out.extend(format!("$({name})").bytes()),
                }
                tail
            }
            None => {
                out.push(b'$');
                after.strip_prefix('$').unwrap_or(after)
            }
        };
        if out.len() >= MAX_BYTES {
            break;
        }
    }
    out.extend(rest.bytes());
    ensure!(
        out.len() < MAX_BYTES,
        "is longer than the 128 KiB that Linux allows"
    );
    Ok(out)
}

/// Adds `entries` to `variables`, in order.
pub(crate) fn environment(
    mut variables: Variables,
    entries: &[EnvEntry],
    address: IpAddr,
) -> anyhow::Result<Variables> {
    for entry in entries {
        let value = match &entry.value {
            Some(Value::Literal(bytes)) => bytes.clone(),
            Some(Value::Expandable(text)) => expand(text, &variables)
                .map_err(|error| error.context(format!("env {:?}", entry.name)))?,
            Some(Value::Address(_)) => address.to_string().into_bytes(),
            None => Vec::new(),
        };
        variables.insert(entry.name.clone(), value);
    }
    Ok(variables)
}

/// `command` replaces the image's entrypoint and command; `args` only its command.
pub(crate) fn command_line(
    container: &PodContainer,
    image: &ImageConfig,
    variables: &Variables,
) -> anyhow::Result<Vec<Vec<u8>>> {
    let mut words = Vec::new();
    if container.command.is_empty() {
        let default = image.cmd.iter().filter(|_| container.args.is_empty());
        let own = image.entrypoint.iter().chain(default).flatten();
        words.extend(own.map(|word| word.clone().into_bytes()));
    }
    for word in container.command.iter().chain(&container.args) {
        words.push(expand(word, variables).map_err(|error| error.context("an argument"))?);
    }
    ensure!(!words.is_empty(), "neither it nor its image has a command");
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expansion_follows_kubernetes() {
        let variables = [("A".into(), b"a".into()), ("R".into(), b"$(A)".into())].into();
        for (text, expected) in [
            ("$(A)-$(A)", "a-a"),
            ("$$(A)", "$(A)"),
            ("$$$(A)", "$a"),
            ("$(R)", "$(A)"),
            ("$(B) $() $A ${A} $", "$(B) $() $A ${A} $"),
            ("$(A$(A))", "$(A$(A))"),
            ("$(A $$", "$(A $"),
        ] {
            assert_eq!(
                expand(text, &variables).unwrap(),
                expected.as_bytes(),
                "{text}"
            );
        }
    }

    #[test]
    fn values_that_double_are_stopped() {
        let entry = |text: &str| EnvEntry {
            name: "A".into(),
            value: Some(Value::Expandable(text.into())),
        };
        let entries = vec![entry("$(A)$(A)"); 64];
        let error = environment(Variables::new(), &entries, [127, 0, 0, 1].into()).unwrap_err();
        assert!(format!("{error:#}").contains("128 KiB"));
    }

    #[test]
    fn command_and_args_replace_the_images_own() {
        let list = |text: &str| {
            text.split_whitespace()
                .map(String::from)
                .collect::<Vec<_>>()
        };
        let image = ImageConfig {
            entrypoint: Some(list("e")),
            cmd: Some(list("d")),
            ..Default::default()
        };
        for (command, args, expected) in [
            ("", "", "e d"),
            ("c", "", "c"),
            ("", "a", "e a"),
            ("c", "a", "c a"),
        ] {
            let container = PodContainer {
                command: list(command),
                args: list(args),
                ..Default::default()
            };
            let words = command_line(&container, &image, &Variables::new()).unwrap();
            assert_eq!(words.join(&b' '), expected.as_bytes());
        }
    }

    #[test]
    fn fuzz_expansion() {
        let variables: Variables = [("A".into(), vec![b'a'; 100])].into();
        sluice_fuzz::text(&["x $(A) $$(A) $(B) $"], move |text| {
            let escaped = expand(&text.replace('$', "$$"), &variables);
            assert_eq!(escaped.unwrap(), text.as_bytes());
            expand(text, &variables).is_ok()
        });
    }
}
