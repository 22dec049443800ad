//! The objects that one launch refers to, each fetched once and forgotten with the submission.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Client, ResourceExt,
    api::{GetParams, ListParams, PostParams},
    core::Request,
};
use serde_json::{Value, json};
use sluice_model::{Reason, ReasonCode};
use sluice_runtime::explain;

use super::{Halt, Problem, decoded, missing};

const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    ConfigMap,
    Secret,
    Account,
    Claim,
    Volume,
    /// Of the namespace `default`.
    DefaultService,
}

impl Kind {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::ConfigMap => "ConfigMap",
            Self::Secret => "Secret",
            Self::Account => "ServiceAccount",
            Self::Claim => "PersistentVolumeClaim",
            Self::Volume => "PersistentVolume",
            Self::DefaultService => "Service",
        }
    }

    fn path(self, namespace: &str) -> String {
        let plural = self.as_str().to_lowercase() + "s";
        match self {
            Self::Volume => format!("/api/v1/{plural}"),
            Self::DefaultService => format!("/api/v1/namespaces/default/{plural}"),
            _ => format!("/api/v1/namespaces/{namespace}/{plural}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Want {
    Object(Kind, String),
    /// All those of the namespace.
    Services,
    Token {
        pod: String,
        account: String,
        audience: Option<String>,
    },
}

/// Null for an object that does not exist. It has no `Debug`, since it holds Secrets.
#[derive(Default)]
pub(super) struct Objects(pub(super) HashMap<Want, Value>);

/// Pods may name objects with any text, which must not reach into another path of the API.
fn is_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_plain)
}

impl Objects {
    pub(super) fn wanted(&self, want: Want) -> Result<&Value, Halt> {
        self.0.get(&want).ok_or(Halt::Fetch(want))
    }

    pub(super) fn get(&self, kind: Kind, name: &str) -> Result<&Value, Halt> {
        match is_name(name) {
            true => self.wanted(Want::Object(kind, name.into())),
            false => Ok(&Value::Null),
        }
    }

    pub(super) fn require(&self, kind: Kind, name: &str) -> Result<&Value, Halt> {
        match self.get(kind, name)? {
            Value::Null => Err(missing(format!("{} {name} does not exist", kind.as_str()))),
            object => Ok(object),
        }
    }

    /// The keys of a ConfigMap or Secret.
    pub(super) fn data(
        &self,
        kind: Kind,
        name: &str,
        optional: bool,
    ) -> Result<BTreeMap<&str, Vec<u8>>, Halt> {
        let object = match optional {
            true => self.get(kind, name)?,
            false => self.require(kind, name)?,
        };
        let mut data = BTreeMap::new();
        for field in ["data", "binaryData"] {
            for (key, value) in object[field].as_object().into_iter().flatten() {
                let bytes = match (kind, field) {
                    (Kind::ConfigMap, "data") => value.as_str().map(Into::into),
                    _ => decoded(value),
                };
                data.insert(key.as_str(), bytes.unwrap_or_default());
            }
        }
        Ok(data)
    }
}

/// Null for an object that does not exist.
pub(super) async fn fetch(
    client: &Client,
    want: &Want,
    pod: &Pod,
    token_life: Duration,
) -> Result<Value, Problem> {
    let namespace = pod.namespace().unwrap_or_default();
    let (what, request) = match want {
        Want::Object(kind, name) => (
            format!("{} {name}", kind.as_str()),
            Request::new(kind.path(&namespace)).get(name, &GetParams::default()),
        ),
        Want::Services => (
            "the namespace's Services".into(),
            Request::new(format!("/api/v1/namespaces/{namespace}/services"))
                .list(&ListParams::default()),
        ),
        Want::Token {
            account, audience, ..
        } => {
            let body = json!({"spec": {
                "audiences": Vec::from_iter(audience),
                "expirationSeconds": token_life.as_secs().clamp(600, u32::MAX.into()),
                "boundObjectRef": {
                    "apiVersion": "v1", "kind": "Pod", "name": pod.name_any(), "uid": pod.uid(),
                },
            }});
            let (params, body) = (PostParams::default(), body.to_string().into());
            let accounts = Request::new(Kind::Account.path(&namespace));
            (
                format!("a token for the ServiceAccount {account}"),
                accounts.create_subresource("token", account, &params, body),
            )
        }
    };
    let failed = |why: &str| {
        let message = format!("cannot get {what}: {why}");
        Problem::Waits(Reason::new(ReasonCode::ObjectMissing, message))
    };
    let request = request.map_err(|error| failed(&error.to_string()))?;
    // As text, since kube logs any body that it cannot decode.
    match tokio::time::timeout(TIMEOUT, client.request_text(request)).await {
        Ok(Ok(text)) => serde_json::from_str(&text).map_err(|_| failed("it is not JSON")),
        Ok(Err(kube::Error::Api(status))) if status.is_not_found() => Ok(Value::Null),
        Ok(Err(error)) => Err(failed(&explain(&error))),
        Err(_) => Err(failed("the API server did not answer in time")),
    }
}
