//! Carries a container's environment and command line into it.
//!
//! Apptainer's flags and variables mangle some values and names, and would show arguments on the
//! node. But its built-in interpreter reads `/.singularity.d/env/*.sh` inside the container, even
//! in an image without a shell. This is the last of those files. All of users' text in it is
//! hexadecimal escapes.

use std::fmt::Write;

use crate::expand::Variables;

pub(crate) const SCRIPT_PATH: &str = "/.singularity.d/env/zzz-sluice.sh";
/// A FIFO, written to just before the command starts.
pub(crate) const STARTED_PATH: &str = "/.sluice/started";
/// Where Apptainer mounts the driver's libraries.
pub(crate) const GPU_LIBRARIES: &str = "/.singularity.d/libs";
/// Variables that the interpreter does not let a script set.
pub(crate) const READ_ONLY: [&str; 6] = [
    "UID",
    "EUID",
    "GID",
    "APPTAINER_NAME",
    "APPTAINER_CONTAINER",
    "SINGULARITY_APPNAME",
];

pub(crate) fn script(
    variables: &Variables,
    words: &[Vec<u8>],
    directory: &str,
    gpus: bool,
) -> String {
    let mut lines = vec![
        format!("cd {}", quote(directory.as_bytes())),
        "unset PS1 OLDPWD".into(),
    ];
    let settable = variables
        .iter()
        .filter(|(name, _)| !READ_ONLY.contains(&name.as_str()));
    for (number, (name, value)) in settable.enumerate() {
        // Through a reference, since `export` refuses names with dots or dashes.
        let (name, value) = (quote(name.as_bytes()), quote(value));
        lines.push(format!(
            "declare -n __sluice{number}={name}; export __sluice{number}={value}"
        ));
    }
    if gpus {
        lines.push(format!(
            r#"export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{GPU_LIBRARIES}""#
        ));
    }
    let words: Vec<_> = words.iter().map(|word| quote(word)).collect();
    lines.push(format!("set -- {}", words.join(" ")));
    lines.push(format!(
        r#"if command -v "$1" >/dev/null; then echo >{STARTED_PATH}; exec "$@"; fi
echo "the container's command is not an executable file in its image" >&2
exit 127
"#
    ));
    lines.join("\n")
}

fn quote(bytes: &[u8]) -> String {
    let escaped = bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "\\x{byte:02x}");
        text
    });
    format!("$'{escaped}'")
}
