//! Where metrics and spans go.

use std::net::SocketAddr;

use http::Uri;
use serde::Deserialize;

/// The `telemetry` section.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TelemetryConfig {
    pub(crate) metrics_listen: Option<SocketAddr>,
    pub(crate) otlp_endpoint: Option<Collector>,
    pub(crate) sample_ratio: Option<Ratio>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Collector(pub(crate) String);

impl TryFrom<String> for Collector {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        let is_http = |uri: Uri| matches!(uri.scheme_str(), Some("http" | "https"));
        match url.parse().is_ok_and(is_http) {
            true => Ok(Self(url)),
            false => Err("must be a URL, such as \"http://collector:4317\""),
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Ratio(pub(crate) f64);

impl TryFrom<f64> for Ratio {
    type Error = &'static str;

    fn try_from(ratio: f64) -> Result<Self, Self::Error> {
        match (0.0..=1.0).contains(&ratio) {
            true => Ok(Self(ratio)),
            false => Err("must be from 0 to 1, such as 0.05"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layers;

    #[test]
    fn a_bad_value_is_refused_with_its_key_and_an_example() {
        let refusal = |key, value| {
            let mut layers = Layers::default();
            layers.set("--set", key, value).unwrap();
            let built = layers.build::<TelemetryConfig>();
            built.err().map(|error| error.to_string())
        };
        assert_eq!(refusal("otlp_endpoint", "https://collector:4317"), None);
        assert_eq!(refusal("otlp_endpoint", ""), None);
        assert_eq!(refusal("sample_ratio", "0"), None);
        for (key, value) in [
            ("otlp_endpoint", "collector:4317"),
            ("sample_ratio", "50"),
            ("sample_ratio", "NaN"),
        ] {
            let told = refusal(key, value).unwrap();
            assert!(told.contains(key) && told.contains("such as"), "{told}");
        }
    }
}
