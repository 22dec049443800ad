//! What probes and lifecycle hooks do.

mod http;

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use nix::unistd::Pid;
use sluice_proto::internal::{GrpcAction, PodAction, TcpAction, pod_action::Kind};
use tokio::net::TcpStream;
use tonic::transport::Endpoint;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::{
    blueprint::Blueprint, expand::expand, join::Visit, node::SYSTEM_PATH, script::GPU_LIBRARIES,
};

/// One run of a container, as actions reach it. An error says in a few words why one failed.
pub(crate) struct Target<'a> {
    pub(crate) blueprint: &'a Blueprint,
    pub(crate) apptainer: Pid,
    pub(crate) cgroups: &'a [PathBuf],
}

impl Target<'_> {
    /// As [`Self::act`], but with `$(VAR)` expanded in a command, which Kubernetes does only for probes.
    pub(crate) async fn probe(&self, action: &PodAction) -> anyhow::Result<()> {
        let Some(Kind::Exec(exec)) = &action.kind else {
            return self.act(action).await;
        };
        let words = exec
            .command
            .iter()
            .map(|word| expand(word, &self.blueprint.variables));
        self.exec(words.collect::<Result<_, _>>()?).await
    }

    pub(crate) async fn act(&self, action: &PodAction) -> anyhow::Result<()> {
        match &action.kind {
            Some(Kind::Exec(exec)) => {
                self.exec(
                    exec.command
                        .iter()
                        .map(|word| word.clone().into_bytes())
                        .collect(),
                )
                .await
            }
            Some(Kind::Http(request)) => {
                let stream = self
                    .connect(&request.target.clone().unwrap_or_default())
                    .await?;
                http::get(stream, request).await
            }
            Some(Kind::Tcp(target)) => self.connect(target).await.map(drop),
            Some(Kind::Grpc(call)) => ask_health(self.blueprint.address, call).await,
            Some(Kind::SleepSeconds(seconds)) => {
                tokio::time::sleep(Duration::from_secs((*seconds).into())).await;
                Ok(())
            }
            None => bail!("it has no action"),
        }
    }

    async fn exec(&self, words: Vec<Vec<u8>>) -> anyhow::Result<()> {
        let plan = &self.blueprint.plan;
        let mut variables = self.blueprint.variables.clone();
        variables
            .entry("PATH".into())
            .or_insert_with(|| SYSTEM_PATH.into());
        if plan.gpus {
            let path = variables.entry("LD_LIBRARY_PATH".into()).or_default();
            let colon = if path.is_empty() { "" } else { ":" };
            path.extend(colon.bytes().chain(GPU_LIBRARIES.bytes()));
        }
        let visit = Visit {
            apptainer: self.apptainer.as_raw(),
            cgroups: self.cgroups.into(),
            privileges: plan.privileges.clone(),
            working_dir: plan.working_dir.clone(),
            variables,
            words,
        };
        visit.run().await
    }

    async fn connect(&self, target: &TcpAction) -> anyhow::Result<TcpStream> {
        let port = u16::try_from(target.port)?;
        let stream = match target.host.as_str() {
            "" => TcpStream::connect((self.blueprint.address, port)).await,
            host => TcpStream::connect((host, port)).await,
        };
        stream.with_context(|| format!("port {port}"))
    }
}

async fn ask_health(address: IpAddr, call: &GrpcAction) -> anyhow::Result<()> {
    let address = SocketAddr::new(address, call.port.try_into()?);
    let Ok(channel) = Endpoint::from_shared(format!("http://{address}"))?
        .connect()
        .await
    else {
        bail!("port {} takes no connection", call.port);
    };
    let service = call.service.clone();
    let status = match HealthClient::new(channel)
        .check(HealthCheckRequest { service })
        .await
    {
        Ok(answer) => answer.into_inner().status(),
        Err(error) => bail!("the call ended with {:?}", error.code()),
    };
    ensure!(
        status == ServingStatus::Serving,
        "the answer was {}",
        status.as_str_name()
    );
    Ok(())
}
