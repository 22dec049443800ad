//! Which fields of a pod Slurm can honour. Any other that asks for something is refused by name.

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
/// What root has in a container anyway, and `IPC_LOCK`, for which Slurm's limit on locked memory stands in.
const ADDABLE: [&str; 15] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "IPC_LOCK",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

enum Rule {
    Supported,
    /// It depends on the fields inside.
    Inside,
    Refused,
}

/// The paths of the fields that cannot be honoured.
pub fn unsupported_fields(spec: &PodSpec) -> Vec<String> {
    let mut found = Vec::new();
    visit("spec", "spec", &json!(spec), &mut found);
    found
}

fn visit(parent: &str, path: &str, value: &Value, found: &mut Vec<String>) {
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        visit(parent, &format!("{path}[{index}]"), item, found);
    }
    for (field, value) in value.as_object().into_iter().flatten() {
        let is_empty = value.as_array().is_some_and(Vec::is_empty);
        if is_empty || *value == false || *value == "" {
            continue;
        }
        let path = format!("{path}.{field}");
        match rule(parent, field, value) {
            Rule::Supported => {}
            Rule::Inside if (parent, field.as_str()) == ("spec", "resources") => {
                visit("podResources", &path, value, found);
            }
            Rule::Inside => visit(field, &path, value, found),
            Rule::Refused => found.push(path),
        }
    }
}

#[rustfmt::skip]
fn rule(parent: &str, field: &str, value: &Value) -> Rule {
    let only = |holds: bool| if holds { Rule::Supported } else { Rule::Refused };
    match (parent, field) {
        ("spec", "activeDeadlineSeconds" | "automountServiceAccountToken" | "enableServiceLinks"
            | "hostNetwork" | "hostUsers" | "hostname" | "imagePullSecrets" | "nodeName"
            | "nodeSelector" | "preemptionPolicy" | "priority" | "priorityClassName"
            | "restartPolicy" | "schedulerName" | "serviceAccount" | "serviceAccountName"
            | "subdomain" | "terminationGracePeriodSeconds" | "tolerations") => Rule::Supported,
        ("spec", "affinity" | "containers" | "dnsConfig" | "initContainers" | "resources"
            | "securityContext" | "volumes") => Rule::Inside,
        ("spec", "dnsPolicy") => only(*value != "None"),
        ("spec", "os") => only(value["name"] == "linux"),
        ("spec", "topologySpreadConstraints") => {
            let mut all = value.as_array().into_iter().flatten();
            only(all.all(|spread| spread["whenUnsatisfiable"] == "ScheduleAnyway"))
        }
        ("affinity", "nodeAffinity") => Rule::Supported,
        ("affinity", "podAffinity" | "podAntiAffinity") => Rule::Inside,
        ("podAffinity" | "podAntiAffinity", _) => only(field != REQUIRED),

        ("containers" | "initContainers", "args" | "command" | "env" | "envFrom" | "image"
            | "imagePullPolicy" | "name" | "resizePolicy" | "terminationMessagePolicy"
            | "terminationMessagePath" | "workingDir") => Rule::Supported,
        ("containers" | "initContainers", "livenessProbe" | "readinessProbe" | "startupProbe")
            | ("lifecycle", "postStart" | "preStop") => Rule::Supported,
        ("containers" | "initContainers", "lifecycle" | "ports" | "resources" | "securityContext"
            | "volumeMounts") => Rule::Inside,
        ("initContainers", "restartPolicy") => only(*value == "Always"),
        ("ports", "hostPort") => only(*value == 0),
        ("ports", _) => Rule::Supported,
        ("resources", "limits" | "requests") | ("podResources", "requests") => Rule::Inside,
        ("limits" | "requests", "cpu" | "memory" | super::GPU) => Rule::Supported,
        ("limits" | "requests", _) => only(*value == "0"),
        ("securityContext", "allowPrivilegeEscalation" | "fsGroup" | "fsGroupChangePolicy"
            | "readOnlyRootFilesystem" | "runAsGroup" | "runAsNonRoot" | "runAsUser") => Rule::Supported,
        ("securityContext", "capabilities" | "seLinuxOptions") => Rule::Inside,
        ("securityContext", "procMount") => only(*value == "Default"),
        ("securityContext", "appArmorProfile") => only(value["type"] == "Unconfined"),
        ("securityContext", "seccompProfile") => only(value["type"] != "Localhost"),
        ("capabilities", "add") => {
            let mut names = value.as_array().into_iter().flatten().filter_map(Value::as_str);
            only(names.all(|name| ADDABLE.contains(&name.to_uppercase().trim_start_matches("CAP_"))))
        }
        ("capabilities", "drop") => Rule::Supported,

        ("volumeMounts", "mountPath" | "name" | "readOnly" | "subPath" | "subPathExpr") => Rule::Supported,
        ("volumeMounts", "mountPropagation") => only(*value == "None"),
        ("volumeMounts", "recursiveReadOnly") => only(*value != "Enabled"),
        ("volumes", "configMap" | "downwardAPI" | "hostPath" | "name" | "persistentVolumeClaim"
            | "projected" | "secret") => Rule::Supported,
        ("volumes", "emptyDir") => Rule::Inside,
        ("emptyDir", "medium") => only(*value == "Memory"),
        ("emptyDir", "sizeLimit") => Rule::Supported,
        _ => Rule::Refused,
    }
}
