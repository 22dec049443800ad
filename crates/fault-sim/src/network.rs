//! What lies between the processes: it delays every message, and on a fault holds, drops or repeats it.
//!
//! A stream keeps its order, as TCP does, and loses messages only by breaking. Separate streams and
//! requests overtake one another freely.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc},
    task::yield_now,
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use crate::{
    dice::Dice,
    process::{Process, spawn},
    shared::Shared,
};

/// The way to something, from all that call it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    /// From controllers to the queue.
    Queue,
    Matcher,
    Store,
    /// Controllers' requests and watches alike.
    ApiServer,
    /// Only the watches of pods, as when the API server's cache of one kind falls behind.
    PodWatch,
    JobWatch,
    NodeWatch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trouble {
    /// Streams break, and requests fail.
    Cut,
    /// Messages are held, and arrive late.
    Stall,
    /// Half of the requests take effect, but their callers hear only of an error.
    LoseAnswers,
    /// Half of the messages arrive twice.
    Repeat,
}

/// The message did not arrive.
#[derive(Debug)]
pub(crate) struct Lost;

#[derive(Clone)]
pub(crate) struct Network {
    dice: Dice,
    /// One message in this many is slow.
    slow_odds: Option<u32>,
    /// How many faults are causing each trouble.
    troubles: Shared<BTreeMap<(Link, Trouble), u32>>,
    changed: Arc<Notify>,
}

impl Network {
    pub(crate) fn new(dice: Dice, slow_odds: Option<u32>) -> Self {
        Self {
            dice,
            slow_odds,
            troubles: Shared::default(),
            changed: Arc::default(),
        }
    }

    pub(crate) async fn trouble(&self, link: Link, trouble: Trouble, lasts: Duration) {
        *self.troubles.lock().entry((link, trouble)).or_default() += 1;
        self.changed.notify_waiters();
        sleep(lasts).await;
        *self.troubles.lock().entry((link, trouble)).or_default() -= 1;
        self.changed.notify_waiters();
    }

    fn has(&self, link: Link, trouble: Trouble) -> bool {
        self.troubles.lock().get(&(link, trouble)) > Some(&0)
    }

    /// Whether a trouble that hits half of the messages hits this one.
    pub(crate) fn hits(&self, link: Link, trouble: Trouble) -> bool {
        self.has(link, trouble) && self.dice.one_in(2)
    }

    /// Takes as long as one message does.
    pub(crate) async fn delay(&self) {
        if self.slow_odds.is_some_and(|odds| self.dice.one_in(odds)) {
            sleep(self.dice.millis(10..400)).await;
        } else if self.dice.one_in(2) {
            sleep(self.dice.millis(1..4)).await;
        } else {
            yield_now().await;
        }
    }

    /// Waits for the end of any stall.
    pub(crate) async fn clear(&self, link: Link) -> Result<(), Lost> {
        loop {
            if self.has(link, Trouble::Cut) {
                return Err(Lost);
            }
            if !self.has(link, Trouble::Stall) {
                return Ok(());
            }
            self.changed.notified().await;
        }
    }

    /// Carries one message.
    pub(crate) async fn cross(&self, link: Link) -> Result<(), Lost> {
        // Messages that a stall has held set out together, and still overtake one another.
        self.clear(link).await?;
        self.delay().await;
        self.clear(link).await
    }

    /// Carries the answer to a request that has taken effect.
    pub(crate) async fn answer(&self, link: Link) -> Result<(), Lost> {
        self.cross(link).await?;
        match self.hits(link, Trouble::LoseAnswers) {
            true => Err(Lost),
            false => Ok(()),
        }
    }

    /// Opens a connection, if the server takes it.
    pub(crate) async fn connect(
        &self,
        link: Link,
        client: &Process,
        server: &Process,
    ) -> Result<Connection, Lost> {
        self.cross(link).await?;
        server.is_responsive().then_some(()).ok_or(Lost)?;
        Ok(Connection {
            network: self.clone(),
            link,
            ends: [client.connections(), server.connections()],
            broken: CancellationToken::new(),
        })
    }
}

pub(crate) struct Connection {
    network: Network,
    link: Link,
    ends: [CancellationToken; 2],
    broken: CancellationToken,
}

impl Connection {
    /// One direction. The receiver ends when the sender is dropped, or the connection breaks.
    pub(crate) fn stream<T: Clone + Send + 'static>(
        &self,
        capacity: usize,
    ) -> (mpsc::Sender<T>, mpsc::UnboundedReceiver<T>) {
        let (sender, mut sent) = mpsc::channel::<T>(capacity);
        let (deliver, receiver) = mpsc::unbounded_channel();
        let (network, link, broken) = (self.network.clone(), self.link, self.broken.clone());
        let [client, server] = self.ends.clone();
        spawn(async move {
            let carry = async {
                let mut batch = Vec::new();
                while sent.recv_many(&mut batch, capacity).await > 0 {
                    network.cross(link).await?;
                    for message in batch.drain(..) {
                        if network.hits(link, Trouble::Repeat) {
                            deliver.send(message.clone()).ok();
                        }
                        deliver.send(message).map_err(|_| Lost)?;
                    }
                }
                Ok(())
            };
            tokio::select! {
                biased;
                () = broken.cancelled() => {}
                () = client.cancelled() => {}
                () = server.cancelled() => {}
                Err(Lost) | Ok(()) = carry => broken.cancel(),
            }
        });
        (sender, receiver)
    }
}
