//! What the API server means by refusing to create an object.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::core::Status;
use sluice_workloads::thousandths;

/// One thing that is wrong with a part of a manifest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Fault {
    /// Empty if it is not known.
    pub(super) field: String,
    pub(super) description: String,
    pub(super) forbidden: bool,
}

impl Fault {
    pub(super) fn new(field: impl Into<String>, description: impl Into<String>) -> Self {
        Self {
            field: field.into(),
            description: description.into(),
            forbidden: false,
        }
    }

    pub(super) fn forbidden(field: &str, description: &str) -> Self {
        Self {
            forbidden: true,
            ..Self::new(field, description)
        }
    }

    /// Turns a path in the object that was sent into one in the part as it was written.
    pub(super) fn relocated(mut self, prefix: &str, added_env: usize) -> Self {
        if let Some((container, rest)) = self.field.split_once(".env[")
            && let Some((index, rest)) = rest.split_once(']')
            && let Ok(index) = index.parse::<usize>()
        {
            let index = index.saturating_sub(added_env);
            self.field = format!("{container}.env[{index}]{rest}");
        }
        if !self.field.is_empty() && self.field != NAMESPACE {
            self.field.insert_str(0, prefix);
        }
        self
    }
}

const NAMESPACE: &str = "metadata.namespace";

/// How the refusals of Kubernetes' own admission begin, and the field that each is about.
const OPENINGS: [(&str, &str); 4] = [
    (
        "error looking up service account",
        "spec.serviceAccountName",
    ),
    ("no PriorityClass with name", "spec.priorityClassName"),
    ("pod rejected: RuntimeClass", "spec.runtimeClassName"),
    ("unable to create new content in namespace", NAMESPACE),
];

/// Any of its text may quote `env` values.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    NameTaken,
    /// It would fit if others' objects went.
    QuotaFull(String),
    Unauthenticated,
    /// Whoever asked has no right to create it.
    Denied(String),
    /// Trying again may help.
    Passing(String),
    /// The object itself is refused. Never empty.
    Faults(Vec<Fault>),
}

impl Refusal {
    pub(super) fn of(status: &Status) -> Self {
        let message = status.message.as_str();
        let one = |fault| Self::Faults(vec![fault]);
        let details = status.details.as_ref();
        match status.code {
            401 => return Self::Unauthenticated,
            409 if status.is_already_exists() => return Self::NameTaken,
            408 | 409 | 429 | 500.. => return Self::Passing(message.into()),
            _ => {}
        }
        if message.starts_with("admission webhook ") {
            return one(Fault::forbidden("", message));
        }
        if let Some(details) = details.filter(|it| status.code == 404 && it.kind == "namespaces") {
            let name = &details.name;
            let advice = format!("the namespace {name} does not exist; create it, or name another");
            return one(Fault::new(NAMESPACE, advice));
        }
        let causes = details.into_iter().flat_map(|details| &details.causes);
        let causes = causes.filter(|cause| status.code == 422 && !cause.field.is_empty());
        let causes: Vec<_> = causes.map(|c| Fault::new(&c.field, &c.message)).collect();
        if !causes.is_empty() {
            return Self::Faults(causes);
        }
        if let Some((_, why)) = message.split_once(" cannot be handled as a ") {
            return Self::Faults(undecodable(why.split_once(": ").map_or(why, |it| it.1)));
        }
        match message.split_once(" is forbidden: ") {
            Some((_, why)) => forbidden(why),
            None if status.code == 403 => one(Fault::forbidden("", message)),
            None => one(Fault::new("", message)),
        }
    }
}

fn forbidden(why: &str) -> Refusal {
    if why.starts_with("User ") {
        return Refusal::Denied(why.into());
    }
    // Both are seen for a moment after a namespace or its quota is made.
    if why.starts_with("status unknown for quota") {
        return Refusal::QuotaFull(why.into());
    }
    if why.ends_with(r#"serviceaccount "default" not found"#) {
        return Refusal::Passing(why.into());
    }
    let fault = match why.starts_with("exceeded quota: ") {
        true if !is_above_hard_limit(why) => return Refusal::QuotaFull(why.into()),
        true => {
            let advice = format!("{why}; that is more than the whole quota, so ask for less");
            Fault::forbidden("", &advice)
        }
        false => {
            let known = OPENINGS.iter().find(|(start, _)| why.starts_with(start));
            Fault::forbidden(known.map_or("", |(_, field)| field), why)
        }
    };
    Refusal::Faults(vec![fault])
}

/// Reads `exceeded quota: team, requested: cpu=4,pods=1, used: cpu=1,pods=9, limited: cpu=2,pods=9`.
fn is_above_hard_limit(why: &str) -> bool {
    let amounts = |heading: &'static str| {
        let list = why.split(", ").find_map(|it| it.strip_prefix(heading));
        let entries = list.unwrap_or_default().split(',');
        entries.filter_map(|entry| {
            let (resource, amount) = entry.split_once('=')?;
            Some((resource, thousandths(&Quantity(amount.into()))?))
        })
    };
    amounts("requested: ").any(|(resource, asked)| {
        amounts("limited: ").any(|(limited, most)| limited == resource && asked > most)
    })
}

/// The API server gives no causes for these, only the words of Go's decoder.
fn undecodable(why: &str) -> Vec<Fault> {
    let unknown = why.split("unknown field \"").skip(1);
    let unknown = unknown.filter_map(|rest| Some(rest.split_once('"')?.0));
    let advice = "there is no such field; check its spelling and indentation";
    let unknown: Vec<_> = unknown.map(|field| Fault::new(field, advice)).collect();
    if !unknown.is_empty() {
        return unknown;
    }
    let mistyped = || {
        let rest = why.strip_prefix("json: cannot unmarshal ")?;
        let (found, rest) = rest.split_once(" into Go struct field ")?;
        let (path, wanted) = rest.split_once(" of type ")?;
        let fields = path.split('.');
        let fields: Vec<_> = fields
            .filter(|it| it.starts_with(char::is_lowercase))
            .collect();
        let wanted = match wanted {
            "string" => "a string; put it in quotes",
            "bool" => "true or false",
            _ if wanted.starts_with("int") => "a whole number",
            _ if wanted.starts_with("[]") => "a list",
            _ if wanted.starts_with("map[") => "a mapping",
            _ => wanted,
        };
        let advice = format!("found {found}, but expected {wanted}");
        Some(Fault::new(fields.join("."), advice))
    };
    let is_quantity = why.starts_with("quantities must") || why.contains("quantity's suffix");
    vec![mistyped().unwrap_or_else(|| match is_quantity {
        true => Fault::new("", "a quantity is malformed; write one as 2, 500m or 4Gi"),
        false => Fault::new("", why),
    })]
}
