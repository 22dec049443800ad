//! OpenAPI schemas for the CRDs, taken from the types that read and write the objects.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Time};
use serde_json::{Value, json};

#[cfg_attr(not(test), allow(dead_code, reason = "a test writes the CRDs"))]
pub(crate) trait Schema {
    fn schema() -> Value;
}

/// Gives types a fixed schema.
macro_rules! schemas {
    ($($name:ty => $schema:tt,)*) => {$(
        impl $crate::schema::Schema for $name {
            fn schema() -> serde_json::Value {
                serde_json::json!($schema)
            }
        }
    )*};
}

/// Declares a struct of optional, camel-case fields, whose comments become their descriptions.
macro_rules! described {
    ($(#[$meta:meta])* struct $name:ident {
        $($(#[doc = $doc:literal])* $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
        #[serde(default, rename_all = "camelCase")]
        pub(crate) struct $name {
            $($(#[doc = $doc])* pub(crate) $field: $type,)*
        }

        impl $crate::schema::Schema for $name {
            fn schema() -> serde_json::Value {
                $crate::schema::object([$((
                    stringify!($field),
                    concat!($($doc),*),
                    <$type as $crate::schema::Schema>::schema(),
                )),*])
            }
        }
    };
}

pub(crate) use {described, schemas};

schemas! {
    bool => {"type": "boolean"},
    String => {"type": "string"},
    u16 => {"type": "integer", "format": "int32"},
    u32 => {"type": "integer", "format": "int32"},
    u64 => {"type": "integer", "format": "int64"},
    Time => {"type": "string", "format": "date-time"},
    Quantity => {"x-kubernetes-int-or-string": true},
    Value => {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
}

impl<T: Schema> Schema for Option<T> {
    fn schema() -> Value {
        T::schema()
    }
}

impl<T: Schema> Schema for Vec<T> {
    fn schema() -> Value {
        json!({"type": "array", "items": T::schema()})
    }
}

impl<T: Schema> Schema for BTreeMap<String, T> {
    fn schema() -> Value {
        json!({"type": "object", "additionalProperties": T::schema()})
    }
}

/// Takes each field's Rust name, description and schema.
pub(crate) fn object<const N: usize>(fields: [(&str, &str, Value); N]) -> Value {
    let mut properties = json!({});
    for (name, description, mut schema) in fields {
        if !description.is_empty() {
            schema["description"] = description.trim().into();
        }
        properties[camel_case(name.trim_start_matches("r#"))] = schema;
    }
    json!({"type": "object", "properties": properties})
}

fn camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let mut joined = words.next().unwrap_or_default().to_owned();
    for (initial, rest) in words.filter_map(|word| word.split_at_checked(1)) {
        joined.extend([&initial.to_uppercase(), rest]);
    }
    joined
}

#[cfg(test)]
pub(crate) mod crd {
    use std::{env, fs, path::Path};

    use super::*;
    use crate::{kinds::Kind, status::Status};

    fn definition<K: Kind>() -> Value {
        let (resource, field) = (K::resource(), K::REPLICA_SPECS);
        let mut spec = K::schema();
        spec["required"] = json!([field]);
        let mut subresources = json!({"status": {}});
        if let Some(role) = K::SCALED_ROLE {
            subresources["scale"] = json!({
                "specReplicasPath": format!(".spec.{field}.{role}.replicas"),
                "statusReplicasPath": format!(".status.replicaStatuses.{role}.active"),
                "labelSelectorPath": format!(".status.replicaStatuses.{role}.selector"),
            });
        }
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{}.{}", resource.plural, resource.group)},
            "spec": {
                "group": resource.group,
                "scope": "Namespaced",
                "names": {"kind": K::NAME, "plural": resource.plural, "singular": K::NAME.to_lowercase()},
                "versions": [{
                    "name": resource.version, "served": true, "storage": true,
                    "subresources": subresources,
                    "additionalPrinterColumns": [
                        {"name": "State", "type": "string", "jsonPath": ".status.conditions[-1:].type"},
                        {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
                    ],
                    "schema": {"openAPIV3Schema": object([("spec", "", spec), ("status", "", Status::schema())])},
                }],
            },
        })
    }

    /// Fails if the kind's CRD in the chart is out of date, or with `UPDATE_CRDS` set rewrites it.
    pub(crate) fn check<K: Kind>() {
        const COMMAND: &str = "UPDATE_CRDS=1 cargo test -p sluice-training crds";
        let plural = K::resource().plural;
        let name = format!("../../deploy/helm/sluice/files/crds/{plural}.yaml");
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
        if env::var_os("UPDATE_CRDS").is_some() {
            let yaml = serde_saphyr::to_string(&definition::<K>()).unwrap();
            fs::write(&path, format!("# Generated by `{COMMAND}`.\n{yaml}")).unwrap();
        }
        let written: Value = serde_saphyr::from_str(&fs::read_to_string(path).unwrap()).unwrap();
        assert_eq!(written, definition::<K>(), "run {COMMAND}");
    }
}
