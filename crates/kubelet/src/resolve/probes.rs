//! Probes and lifecycle hooks, with their ports' names looked up.

use k8s_openapi::{
    api::core::v1::{Container, LifecycleHandler, Probe},
    apimachinery::pkg::util::intstr::IntOrString,
};
use sluice_proto::internal::{
    ExecAction, GrpcAction, HttpAction, HttpHeader, PodAction, PodProbe, TcpAction,
    pod_action::Kind,
};
use sluice_workloads::text;

use super::{Halt, unsupported};

pub(super) fn probe(
    container: &Container,
    probe: Option<&Probe>,
) -> Result<Option<PodProbe>, Halt> {
    let Some(probe) = probe else {
        return Ok(None);
    };
    let action = match &probe.grpc {
        Some(grpc) => {
            let call = GrpcAction {
                port: count(grpc.port),
                service: text(&grpc.service),
            };
            Some(PodAction {
                kind: Some(Kind::Grpc(call)),
            })
        }
        None => {
            let handler = LifecycleHandler {
                exec: probe.exec.clone(),
                http_get: probe.http_get.clone(),
                tcp_socket: probe.tcp_socket.clone(),
                sleep: None,
            };
            hook(container, Some(&handler))?
        }
    };
    Ok(Some(PodProbe {
        action,
        initial_delay_seconds: probe.initial_delay_seconds.map_or(0, count),
        timeout_seconds: probe.timeout_seconds.map_or(0, count),
        period_seconds: probe.period_seconds.map_or(0, count),
        success_threshold: probe.success_threshold.map_or(0, count),
        failure_threshold: probe.failure_threshold.map_or(0, count),
        grace_period_seconds: probe.termination_grace_period_seconds.map(count),
    }))
}

pub(super) fn hook(
    container: &Container,
    handler: Option<&LifecycleHandler>,
) -> Result<Option<PodAction>, Halt> {
    let Some(handler) = handler else {
        return Ok(None);
    };
    let kind = if let Some(exec) = &handler.exec {
        let command = exec.command.clone().unwrap_or_default();
        Some(Kind::Exec(ExecAction { command }))
    } else if let Some(get) = &handler.http_get {
        let headers = get.http_headers.iter().flatten().map(|header| HttpHeader {
            name: header.name.clone(),
            value: header.value.clone(),
        });
        Some(Kind::Http(HttpAction {
            target: Some(target(container, &get.host, &get.port)?),
            path: text(&get.path),
            tls: get.scheme.as_deref() == Some("HTTPS"),
            headers: headers.collect(),
        }))
    } else if let Some(socket) = &handler.tcp_socket {
        Some(Kind::Tcp(target(container, &socket.host, &socket.port)?))
    } else {
        (handler.sleep.as_ref()).map(|sleep| Kind::SleepSeconds(count(sleep.seconds)))
    };
    Ok(Some(PodAction { kind }))
}

fn target(
    container: &Container,
    host: &Option<String>,
    port: &IntOrString,
) -> Result<TcpAction, Halt> {
    let port = match port {
        IntOrString::Int(number) => *number,
        IntOrString::String(name) => {
            let mut ports = container.ports.iter().flatten();
            let named = ports.find(|port| port.name.as_ref() == Some(name));
            named.map(|port| port.container_port).ok_or_else(|| {
                unsupported(format_args!(
                    "a probe or hook on the port {name}, which container {} does not list in its ports",
                    container.name
                ))
            })?
        }
    };
    Ok(TcpAction {
        host: text(host),
        port: count(port),
    })
}

fn count(number: impl Into<i64>) -> u32 {
    u32::try_from(number.into().max(0)).unwrap_or(u32::MAX)
}
