//! Keeps the messages of a stream well under the size that a peer accepts.

const MOST_BYTES: usize = 1 << 20;

/// Always at least one batch, which is empty if there are no items.
pub(crate) fn batches<M: prost::Message>(items: impl Iterator<Item = M>) -> Vec<Vec<M>> {
    let mut batches = Vec::new();
    let (mut batch, mut bytes) = (Vec::new(), 0);
    for item in items {
        if bytes >= MOST_BYTES {
            batches.push(std::mem::take(&mut batch));
            bytes = 0;
        }
        bytes += item.encoded_len();
        batch.push(item);
    }
    batches.push(batch);
    batches
}
