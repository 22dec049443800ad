//! Remembers a controller's answers for a while. Callers with the same question share one call.

use std::{hash::Hash, sync::Arc, time::Instant};

use hashlink::LruCache;
use tokio::sync::{Mutex, OnceCell};

type Answer<V> = Arc<OnceCell<(V, Instant)>>;

pub(super) struct Memo<K, V>(Mutex<LruCache<K, Answer<V>>>);

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    pub(super) fn new(capacity: usize) -> Self {
        Self(Mutex::new(LruCache::new(capacity)))
    }

    /// `ask` gives the answer, and when it expires.
    pub(super) async fn get(&self, question: K, ask: impl Future<Output = (V, Instant)>) -> V {
        let answer = {
            let mut answers = self.0.lock().await;
            let stands = |it: &Answer<V>| it.get().is_none_or(|(_, end)| Instant::now() < *end);
            let answer = answers.remove(&question).filter(stands).unwrap_or_default();
            answers.insert(question, answer.clone());
            answer
        };
        answer.get_or_init(|| ask).await.0.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, time::Duration};

    use super::*;

    #[tokio::test]
    async fn a_crowd_asks_once_and_an_expired_answer_is_not_reused() {
        let (memo, calls) = (Memo::new(4), Cell::new(0));
        let (memo, calls) = (&memo, &calls);
        let get = |life| {
            memo.get("question", async move {
                calls.set(calls.get() + 1);
                tokio::task::yield_now().await;
                (calls.get(), Instant::now() + Duration::from_hours(life))
            })
        };
        assert_eq!(futures::future::join_all([0; 9].map(get)).await, [1; 9]);
        assert_eq!([get(1).await, get(1).await], [2, 2]);
    }
}
