//! A read-only web page over the `dashboard` views.

/// The `dashboard` section.
#[derive(Clone, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {}

pub async fn serve(_config: Config, _context: sluice_runtime::Context) -> anyhow::Result<()> {
    Ok(())
}
