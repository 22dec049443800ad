//! Calls the public API with the address and credentials in the environment.

mod failure;
mod jobs;
mod listings;
mod watch;

use std::{
    env,
    fs::File,
    io::{self, Read},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use sluice_proto::v1::queue_client::QueueClient;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

pub(crate) use self::{failure::Failure, watch::Watch};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Finds out that a stream's peer has gone without a word.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const LARGEST_RESPONSE: usize = 16 << 20;
const LARGEST_AUTHORITY: u64 = 4 << 20;
const SOURCE_ENV: &str = "after `sluice up --dir D`, run `source D/env`";

pub(crate) struct Client {
    queue: QueueClient<Channel>,
    address: String,
    authorization: AsciiMetadataValue,
}

impl Client {
    /// Connects at the first call. Needs an async runtime.
    pub(crate) fn from_env() -> anyhow::Result<Self> {
        let address = variable("SLUICE_ADDR", "the queue's host:port")?;
        let token = variable("SLUICE_TOKEN", "a Kubernetes token")?;
        let ca = variable(
            "SLUICE_CA",
            "the PEM file of the authority that signed the queue's certificate",
        )?;

        let mut authorization = AsciiMetadataValue::try_from(format!("Bearer {token}"))
            .ok()
            .filter(|_| token.bytes().all(|byte| byte.is_ascii_graphic()))
            .ok_or_else(|| anyhow!("SLUICE_TOKEN must be the token alone: one word of ASCII"))?;
        authorization.set_sensitive(true);
        let pem = (File::open(&ca).map_err(Into::into).and_then(authority))
            .with_context(|| format!("cannot use {ca:?}, which SLUICE_CA names"))?;
        let endpoint = Endpoint::from_shared(format!("https://{address}"))
            .ok()
            .filter(|_| !address.contains('/'))
            .with_context(|| format!("SLUICE_ADDR must be host:port, not {address:?}"))?
            .tls_config(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
            .with_context(|| format!("cannot set up TLS to {address:?} with SLUICE_CA, {ca:?}"))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL);
        Ok(Self {
            queue: QueueClient::new(endpoint.connect_lazy())
                .max_decoding_message_size(LARGEST_RESPONSE),
            address,
            authorization,
        })
    }

    /// Makes any one call.
    pub(crate) async fn call<T, R>(
        &self,
        message: T,
        method: impl AsyncFnOnce(QueueClient<Channel>, Request<T>) -> Result<tonic::Response<R>, Status>,
    ) -> Result<R, Failure> {
        let mut request = Request::new(message);
        let metadata = request.metadata_mut();
        metadata.insert("authorization", self.authorization.clone());
        let outcome = tokio::time::timeout(CALL_TIMEOUT, method(self.queue.clone(), request)).await;
        let late = || format!("{} did not answer in {CALL_TIMEOUT:?}", self.address);
        outcome
            .unwrap_or_else(|_| Err(Status::deadline_exceeded(late())))
            .map(tonic::Response::into_inner)
            .map_err(|status| self.explain(&status))
    }

    pub(crate) fn explain(&self, status: &Status) -> Failure {
        Failure::new(status, &self.address)
    }
}

fn variable(name: &str, meaning: &str) -> anyhow::Result<String> {
    let value = env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    // As `$(cat FILE)` leaves them.
    let value = value.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    ensure!(
        !value.is_empty(),
        "{name} is not set. Set it to {meaning}: {SOURCE_ENV}"
    );
    Ok(value.into())
}

/// PEM as its parser wants it, though it was saved on Windows or cut from indented YAML.
fn authority(source: impl Read) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    io::copy(
        &mut sluice_input::decode(source)?.take(LARGEST_AUTHORITY),
        &mut bytes,
    )?;
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.split(['\r', '\n']).map(str::trim);
    let pem = Vec::from_iter(lines.filter(|line| !line.is_empty())).join("\n") + "\n";
    ensure!(
        pem.contains("-----BEGIN CERTIFICATE-----"),
        "it holds no certificate in PEM form"
    );
    Ok(pem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authority_is_read_however_it_was_saved() {
        let pem = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        let windows = format!("\u{feff}{}", pem.replace('\n', " \r\n  "));
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [windows.as_bytes(), &utf16] {
            assert_eq!(authority(bytes).unwrap(), pem);
        }
        assert!(authority(&b"0\x82\x01"[..]).is_err());
    }
}
