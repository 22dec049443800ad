//! One GET request, of whose answer only the status counts.

use std::{fmt::Write, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use sluice_proto::internal::HttpAction;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

/// How much of the rest is read, so that the server does not log a broken connection.
const REST: (u64, Duration) = (10 << 10, Duration::from_millis(100));

pub(super) async fn get(stream: TcpStream, action: &HttpAction) -> anyhow::Result<()> {
    let peer = stream.peer_addr()?;
    let request = request(action, &peer.to_string());
    if !action.tls {
        return exchange(stream, &request).await;
    }
    let config = ClientConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyCertificate))
        .with_no_client_auth();
    let handshake = TlsConnector::from(Arc::new(config)).connect(peer.ip().into(), stream);
    exchange(handshake.await.context("TLS")?, &request).await
}

fn request(action: &HttpAction, peer: &str) -> String {
    let mut text = String::from("GET /");
    for byte in action
        .path
        .strip_prefix('/')
        .unwrap_or(&action.path)
        .bytes()
    {
        let _ = match byte.is_ascii_graphic() {
            true => text.write_char(byte.into()),
            false => write!(text, "%{byte:02X}"),
        };
    }
    text.push_str(" HTTP/1.1\r\n");
    let own = action
        .headers
        .iter()
        .map(|header| (header.name.as_str(), header.value.as_str()));
    let usual = [
        ("Host", peer),
        ("User-Agent", "kube-probe/sluice"),
        ("Accept", "*/*"),
        ("Connection", "close"),
    ];
    let usual = usual.into_iter().filter(|(name, _)| {
        !own.clone()
            .any(|(given, _)| given.eq_ignore_ascii_case(name))
    });
    for (name, value) in usual.chain(own.clone()) {
        let _ = write!(text, "{name}: {value}\r\n");
    }
    text + "\r\n"
}

async fn exchange(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    request: &str,
) -> anyhow::Result<()> {
    stream.write_all(request.as_bytes()).await?;
    stream.flush().await?;
    let mut start = *b"HTTP/1.1 200";
    stream
        .read_exact(&mut start)
        .await
        .context("no answer came")?;
    let status = str::from_utf8(&start).ok().and_then(|text| {
        let (_, status) = text.strip_prefix("HTTP/")?.split_once(' ')?;
        status.parse::<u16>().ok()
    });
    let status = status.context("the answer was not HTTP")?;
    let _ = timeout(REST.1, stream.take(REST.0).read_to_end(&mut Vec::new())).await;
    ensure!((200..400).contains(&status), "the status was {status}");
    Ok(())
}

#[allow(deprecated, reason = "a probe keeps no secret from a quantum computer")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// A kubelet checks no certificate either: a pod's is seldom for its address.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider()
            .signature_verification_algorithms
            .supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use sluice_proto::internal::HttpHeader;

    use super::*;

    #[tokio::test]
    async fn https_takes_any_certificate_and_a_redirect() {
        let own = rcgen::generate_simple_self_signed(["elsewhere.example".into()]).unwrap();
        let key = own.signing_key.serialize_der().try_into().unwrap();
        let config = rustls::ServerConfig::builder_with_provider(Arc::new(provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![own.cert.der().clone()], key)
            .unwrap();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        let serve = async {
            let (stream, _) = listener.accept().await.unwrap();
            let mut stream = tokio_rustls::TlsAcceptor::from(Arc::new(config))
                .accept(stream)
                .await
                .unwrap();
            stream
                .write_all(b"HTTP/1.0 302 Found\r\n\r\n")
                .await
                .unwrap();
            stream.flush().await.unwrap();
            stream
        };
        let action = HttpAction {
            tls: true,
            ..Default::default()
        };
        tokio::join!(get(stream, &action), serve).0.unwrap();
    }

    #[test]
    fn the_path_stays_one_word_and_the_pods_headers_win() {
        let action = HttpAction {
            path: "a b\r\n?é".into(),
            headers: vec![HttpHeader {
                name: "host".into(),
                value: "mine".into(),
            }],
            ..Default::default()
        };
        let text = request(&action, "peer");
        assert!(
            text.starts_with("GET /a%20b%0D%0A?%C3%A9 HTTP/1.1\r\n"),
            "{text}"
        );
        assert!(
            text.ends_with("host: mine\r\n\r\n") && !text.contains("peer"),
            "{text}"
        );
    }
}
