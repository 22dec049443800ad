//! Giving back the room that a burst of work has left in a table.

use std::{collections::HashMap, hash::Hash};

/// Below this, shrinking would only make a table grow again.
const LEAST_ROOM: usize = 64;

/// Call after a removal. It halves a table that is three quarters empty, so its cost is amortised.
pub(crate) fn trim<K: Eq + Hash, V>(table: &mut HashMap<K, V>) {
    let room = LEAST_ROOM.max(2 * table.len());
    if table.capacity() > 2 * room {
        table.shrink_to(room);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_shrinks_as_it_drains_and_keeps_what_is_left() {
        let mut table: HashMap<_, _> = (0..10_000).map(|key| (key, key)).collect();
        for key in 10..10_000 {
            table.remove(&key);
            trim(&mut table);
        }
        assert!(table.capacity() <= 2 * LEAST_ROOM);
        assert_eq!(table, (0..10).map(|key| (key, key)).collect());
    }
}
