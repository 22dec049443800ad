//! Configuration in layers: a file, then the environment, then flags.

mod file;
mod setting;

use std::{ffi::OsString, fmt, path::Path};

use config::{Map, Value, ValueKind};
use serde::de::DeserializeOwned;

use self::setting::Setting;
use crate::log::redacted;

const DEEPEST_KEY: usize = 8;

/// Settings gathered so far. Each one added replaces an earlier one of the same key.
#[derive(Default)]
pub struct Layers(Map<String, Value>);

impl Layers {
    /// Adds a TOML or YAML file.
    pub fn file(&mut self, path: &Path) -> Result<(), ConfigError> {
        let origin = path.display().to_string();
        let failed = |problem| ConfigError::new(problem).located(Some(&origin), "");
        for table in file::tables(path, &origin).map_err(failed)? {
            merge(&mut self.0, table);
        }
        Ok(())
    }

    /// Adds each variable of the form `SLUICE_<SECTION>__<KEY>`.
    pub fn environment(
        &mut self,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<(), ConfigError> {
        for (name, value) in variables {
            let name = name.to_string_lossy();
            let Some(key) = name.strip_prefix("SLUICE_").filter(|_| !is_foreign(&name)) else {
                continue;
            };
            let origin = format!("environment variable {name}");
            let failed = |problem| ConfigError::new(problem).located(Some(&origin), "");
            if !key.contains("__") {
                return Err(failed(
                    "unknown key; write SLUICE_<SECTION>__<KEY>, with two underscores, \
                     as in SLUICE_LOG__LEVEL",
                ));
            }
            let value = value.to_str().ok_or_else(|| failed("is not UTF-8"))?;
            self.set(&origin, &key.to_lowercase().replace("__", "."), value)?;
        }
        Ok(())
    }

    /// Adds one dotted key. Errors will name `origin` as where it came from.
    pub fn set(&mut self, origin: &str, key: &str, value: &str) -> Result<(), ConfigError> {
        if key.split('.').count() > DEEPEST_KEY {
            return Err(ConfigError::new("unknown key").located(Some(origin), key));
        }
        let origin = origin.to_owned();
        let mut value = Value::new(Some(&origin), value);
        let mut parts = key.split('.');
        let section = parts.next().unwrap_or_default();
        for part in parts.rev() {
            value = Value::new(Some(&origin), Map::from([(part.to_owned(), value)]));
        }
        merge(&mut self.0, Map::from([(section.to_owned(), value)]));
        Ok(())
    }

    /// Fails on any key that `T` does not have.
    pub fn build<T: DeserializeOwned>(self) -> Result<T, ConfigError> {
        T::deserialize(Setting::root(self.0))
    }
}

/// The CLI's own variables, and those that Kubernetes injects for each Service named `sluice…`.
fn is_foreign(name: &str) -> bool {
    let is_link = name.contains("_SERVICE_") || name.ends_with("_PORT") || name.contains("_PORT_");
    (is_link && !name.contains("__"))
        || matches!(
            name,
            "SLUICE_ADDR" | "SLUICE_TOKEN" | "SLUICE_CA" | "SLUICE_BRIDGE_CONFIG"
        )
}

fn merge(base: &mut Map<String, Value>, layer: Map<String, Value>) {
    for (key, value) in layer {
        match (base.get_mut(&key).map(|old| &mut old.kind), value) {
            (
                Some(ValueKind::Table(old)),
                Value {
                    kind: ValueKind::Table(new),
                    ..
                },
            ) => merge(old, new),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

/// What is wrong, with which key, and where that key was set.
#[derive(Debug)]
pub struct ConfigError {
    origin: Option<String>,
    key: String,
    problem: String,
}

impl ConfigError {
    fn new(problem: impl fmt::Display) -> Self {
        Self {
            origin: None,
            key: String::new(),
            problem: redacted(problem.to_string()),
        }
    }

    /// The innermost place is the one kept.
    fn located(mut self, origin: Option<&str>, key: &str) -> Self {
        if self.origin.is_none() {
            self.origin = origin.map(str::to_owned);
            self.key = redacted(key.to_owned());
        }
        self
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.origin.as_deref().unwrap_or(""),
            &self.key,
            &self.problem,
        ];
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        f.write_str(&parts.join(": ").replace(char::is_control, " "))
    }
}

impl std::error::Error for ConfigError {}

impl serde::de::Error for ConfigError {
    fn custom<T: fmt::Display>(problem: T) -> Self {
        Self::new(problem)
    }
}

#[cfg(test)]
mod tests;
