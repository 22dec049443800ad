//! Wakes this replica's leaders when any replica's API has written something for them. They poll
//! too, so a lost notification only delays them.

use std::{convert::Infallible, time::Duration};

use sqlx::{PgPool, postgres::PgListener};
use tokio::sync::watch;

use crate::term::Wakes;

pub(crate) async fn listen_for_ever(db: &PgPool, wakes: watch::Sender<Wakes>) -> Infallible {
    loop {
        let listening = async {
            let mut listener = PgListener::connect_with(db).await?;
            listener.listen("sluice").await?;
            while let Ok(notification) = listener.recv().await {
                wakes.send_modify(|wakes| match notification.payload() {
                    "shelves" => wakes.shelves += 1,
                    "questions" => wakes.dry_runs += 1,
                    _ => wakes.controls += 1,
                });
            }
            Ok::<_, sqlx::Error>(())
        };
        if let Err(error) = listening.await {
            tracing::debug!(%error, "cannot listen for notifications");
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
