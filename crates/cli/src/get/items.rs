//! `sluice get` for the types that have a name and no namespace.

use std::{collections::HashMap, io, time::Duration};

use super::{
    Options,
    output::{Output, Row},
};
use crate::{
    client::{Client, Failure},
    terminal::{self, Palette, Problems},
};

const WATCH_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct Args {
    /// Only those with these names
    #[arg(value_name = "NAME")]
    pub(super) names: Vec<String>,
}

pub(super) trait Source {
    type Item: Row + Clone + PartialEq;

    async fn list(&self, client: &Client) -> Result<Vec<Self::Item>, Failure>;
}

pub(super) async fn run<S: Source>(
    client: &Client,
    source: &S,
    Args { names }: &Args,
    options: &Options,
) -> anyhow::Result<()> {
    let kind = S::Item::KIND.as_str();
    let is_wanted = |item: &S::Item| names.is_empty() || names.iter().any(|it| it == item.name());
    let fetch = async || {
        let mut items = source.list(client).await?;
        items.retain(is_wanted);
        Ok::<_, Failure>(items)
    };
    let items = fetch().await?;
    let mut missing = Problems::default();
    for name in names {
        if !items.iter().any(|item| item.name() == name) {
            missing.add(format!(
                "no {kind} is named {name:?}. `sluice get {kind}s` lists them"
            ));
        }
    }
    let mut output = Output::new::<S::Item>(options, io::stdout(), Palette::stdout());
    if options.watch || names.len() == 1 {
        output.each(&items)?;
    } else if items.is_empty() && names.is_empty() && output.is_table() {
        terminal::remark(&format!("No {kind}s found."));
    } else {
        output.list(&items)?;
    }
    missing.finish()?;
    if !options.watch {
        return Ok(());
    }
    let mut shown = items;
    loop {
        tokio::time::sleep(WATCH_PAUSE).await;
        let items = match fetch().await {
            Err(failure) if failure.is_worth_retrying() => continue,
            outcome => outcome?,
        };
        let before: HashMap<_, _> = shown.iter().map(|item| (item.name(), item)).collect();
        let changed = (items.iter()).filter(|item| before.get(item.name()) != Some(item));
        output.each(&Vec::from_iter(changed.cloned()))?;
        shown = items;
    }
}
