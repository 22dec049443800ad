//! Keeps the messages of a stream small, since each takes many times its size while it is decoded.

const MOST_BYTES: usize = 32 << 10;

/// The next message's worth, which is empty only if no items are left.
pub(super) fn next_batch<M: prost::Message>(items: &mut impl Iterator<Item = M>) -> Vec<M> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while bytes < MOST_BYTES
        && let Some(item) = items.next()
    {
        bytes += item.encoded_len();
        batch.push(item);
    }
    batch
}

/// Always at least one batch, which is empty if there are no items.
pub(super) fn batches<M: prost::Message>(mut items: impl Iterator<Item = M>) -> Vec<Vec<M>> {
    let mut batches = vec![next_batch(&mut items)];
    batches.extend(std::iter::from_fn(|| {
        Some(next_batch(&mut items)).filter(|batch| !batch.is_empty())
    }));
    batches
}
