//! Who may see the pages, and what a browser may do with them.

use std::{fs::File, io::Read, net::IpAddr, path::Path, sync::Arc};

use anyhow::{Context, ensure};
use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::Config;

const LONGEST_PASSWORD: usize = 1024;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

#[derive(Clone)]
pub(crate) enum Guard {
    /// Its digest, so that the time of a comparison does not tell its length either.
    Password([u8; 32]),
    /// Any site can point a name of its own at this address, and then read what that name serves.
    Hosts(Arc<[String]>),
}

impl Guard {
    pub(crate) fn new(config: &Config) -> anyhow::Result<Self> {
        if let Some(path) = &config.password_file {
            let password = read_password(path)
                .with_context(|| format!("cannot use dashboard.password_file {path:?}"))?;
            return Ok(Self::Password(Sha256::digest(password).into()));
        }
        ensure!(
            config.listen.ip().is_loopback() || config.proxy_authenticates,
            "dashboard.listen is {}, where anybody could see every job: set dashboard.password_file, \
             or dashboard.proxy_authenticates=true if only such a proxy can reach it",
            config.listen
        );
        for host in &config.hosts {
            ensure!(
                host.parse().is_ok_and(|it: Authority| it.host() == host) && !host.contains('*'),
                "dashboard.hosts takes bare names, such as \"sluice.example.com\", not {host:?}"
            );
        }
        Ok(Self::Hosts(config.hosts.as_slice().into()))
    }

    fn refusal(&self, request: &Request) -> Option<Response> {
        match self {
            Self::Password(digest) => {
                let is_right = |given| Sha256::digest(given)[..].ct_eq(digest).into();
                let challenge = "Basic realm=\"Sluice\", charset=\"UTF-8\"";
                let headers = [(header::WWW_AUTHENTICATE, challenge)];
                let refusal = (StatusCode::UNAUTHORIZED, headers, "A password is needed.\n");
                (!password_of(request).is_some_and(is_right)).then(|| refusal.into_response())
            }
            Self::Hosts(hosts) => {
                let is_ours = |authority: Authority| {
                    let host = authority.host();
                    let mut names = hosts.iter().map(String::as_str).chain(["localhost"]);
                    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                        || names.any(|name| name.eq_ignore_ascii_case(host))
                };
                let advice =
                    "The dashboard does not answer to this name. Add it to dashboard.hosts.\n";
                let refusal = (StatusCode::MISDIRECTED_REQUEST, advice);
                (!authority_of(request).is_some_and(is_ours)).then(|| refusal.into_response())
            }
        }
    }
}

fn read_password(path: &Path) -> anyhow::Result<String> {
    let mut text = String::new();
    let mut file = File::open(path)?.take(2 * LONGEST_PASSWORD as u64);
    file.read_to_string(&mut text)?;
    let password = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        !password.is_empty()
            && text.len() <= LONGEST_PASSWORD
            && !password.contains(char::is_control),
        "it must hold only the password, on one line of up to {LONGEST_PASSWORD} bytes"
    );
    Ok(password.to_owned())
}

fn password_of(request: &Request) -> Option<Vec<u8>> {
    let value = request
        .headers()
        .get(header::AUTHORIZATION)?
        .to_str()
        .ok()?;
    let (scheme, encoded) = value.split_once(' ')?;
    let pair = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    let password = pair.splitn(2, |&byte| byte == b':').nth(1)?;
    scheme
        .eq_ignore_ascii_case("basic")
        .then(|| password.to_vec())
}

fn authority_of(request: &Request) -> Option<Authority> {
    match request.headers().get(header::HOST) {
        Some(host) => host.to_str().ok()?.parse().ok(),
        None => request.uri().authority().cloned(),
    }
}

pub(crate) async fn admit(State(guard): State<Guard>, request: Request, next: Next) -> Response {
    match guard.refusal(&request) {
        Some(refusal) => refusal,
        None => next.run(request).await,
    }
}

pub(crate) async fn confine(mut response: Response) -> Response {
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "no-referrer"),
        ("cross-origin-resource-policy", "same-origin"),
        ("cache-control", "no-store"),
    ] {
        (response.headers_mut()).insert(name, HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(guard: &Guard, name: &str, value: &str) -> u16 {
        let request = Request::builder().header(name, value).body(().into());
        let refusal = guard.refusal(&request.unwrap());
        refusal.map_or(200, |response| response.status().as_u16())
    }

    fn with_password(text: &str) -> anyhow::Result<Guard> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Guard::new(&Config {
            listen: "0.0.0.0:80".parse().unwrap(),
            password_file: Some(file.path().into()),
            ..Config::default()
        })
    }

    #[test]
    fn beyond_loopback_somebody_must_authenticate() {
        for listen in ["0.0.0.0:80", "[::]:80", "192.0.2.1:80"] {
            let mut config = Config {
                listen: listen.parse().unwrap(),
                ..Config::default()
            };
            let refusal = Guard::new(&config).err().unwrap().to_string();
            assert!(refusal.contains("dashboard.password_file"), "{refusal}");
            config.proxy_authenticates = true;
            assert!(Guard::new(&config).is_ok());
        }
    }

    #[test]
    fn only_the_whole_password_is_accepted() {
        let guard = with_password("\u{feff}open:sesame\r\n").unwrap();
        for (pair, expected) in [
            ("anyone:open:sesame", 200),
            (":open:sesame", 200),
            ("open:sesame", 401),
            ("anyone:open:sesame!", 401),
            ("anyone:", 401),
        ] {
            let value = format!("Basic {}", BASE64_STANDARD.encode(pair));
            assert_eq!(status(&guard, "authorization", &value), expected, "{pair}");
        }
        assert_eq!(status(&guard, "authorization", "Basic ?"), 401);
        assert_eq!(status(&guard, "host", "localhost"), 401);
        for text in ["", " \n", "one\ntwo\n", &"x".repeat(5000)] {
            assert!(with_password(text).is_err());
        }
    }

    #[test]
    fn without_a_password_only_addresses_and_known_names_are_answered() {
        let with_host = |host: &str| {
            Guard::new(&Config {
                hosts: vec![host.into()],
                ..Config::default()
            })
        };
        let guard = with_host("sluice.example").unwrap();
        for host in [
            "127.0.0.1:7480",
            "[::1]:7480",
            "LOCALHOST",
            "sluice.example:443",
        ] {
            assert_eq!(status(&guard, "host", host), 200, "{host}");
        }
        for host in [
            "other.example",
            "localhost.example",
            "127.0.0.1.example",
            "",
        ] {
            assert_eq!(status(&guard, "host", host), 421, "{host}");
        }
        for host in ["https://sluice.example", "sluice.example:443", "*.example"] {
            assert!(with_host(host).is_err(), "{host}");
        }
    }

    #[test]
    fn fuzz_headers() {
        let guards = [
            with_password("sesame").unwrap(),
            Guard::new(&Config::default()).unwrap(),
        ];
        let basic = format!("Basic {}", BASE64_STANDARD.encode("a:sesame"));
        sluice_fuzz::text(&[&basic, "[::1]:7480", "localhost:80"], move |value| {
            let is_let_in = |(guard, name)| status(guard, name, value) == 200;
            HeaderValue::from_str(value).is_ok()
                && guards.iter().zip(["authorization", "host"]).any(is_let_in)
        });
    }
}
