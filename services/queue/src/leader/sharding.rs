//! Which matcher plans which pool. No I/O.
//!
//! Every leader shares out all pools, from the same rows, and acts on its own pools' part.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::term::Shard;

/// A move costs a snapshot, so pools stay where they are until loads differ by a third.
pub(super) fn assign(shards: &mut [Shard], live: &[String]) {
    shards.sort_by_key(|shard| (Reverse(shard.load), shard.pool.clone()));
    let mut loads: BTreeMap<&String, u64> = live.iter().map(|matcher| (matcher, 0)).collect();
    for shard in &mut *shards {
        match shard
            .matcher
            .as_ref()
            .and_then(|matcher| loads.get_mut(matcher))
        {
            Some(load) => *load += shard.load,
            None => shard.matcher = None,
        }
    }
    for shard in shards.iter_mut().filter(|shard| shard.matcher.is_none()) {
        if let Some((&matcher, load)) = loads.iter_mut().min_by_key(|(_, load)| **load) {
            *load += shard.load;
            shard.matcher = Some(matcher.clone());
        }
    }
    let (most, least) = (loads.values().max(), loads.values().min());
    if most
        .zip(least)
        .is_some_and(|(most, least)| 3 * (most - least) > *most)
    {
        while even_out(shards, &mut loads).is_some() {}
    }
}

/// Makes the one move to the lightest matcher that helps most, if any helps by more than a tenth.
fn even_out(shards: &mut [Shard], loads: &mut BTreeMap<&String, u64>) -> Option<()> {
    let (&lightest, &least) = loads.iter().min_by_key(|(_, load)| **load)?;
    let gain = |shard: &Shard| {
        let gap = loads.get(shard.matcher.as_ref()?)? - least;
        let left = gap
            .checked_sub(shard.load)
            .filter(|left| 10 * left > shard.load)?;
        Some(u128::from(left) * u128::from(shard.load))
    };
    let best = shards
        .iter_mut()
        .filter_map(|shard| Some((gain(shard)?, shard)));
    let (_, shard) = best.max_by_key(|(gain, _)| *gain)?;
    *loads.get_mut(&shard.matcher.replace(lightest.clone())?)? -= shard.load;
    *loads.get_mut(lightest)? += shard.load;
    Some(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn matchers(count: usize) -> Vec<String> {
        (0..count).map(|number| format!("m{number}")).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(8), ..ProptestConfig::default() })]

        #[test]
        fn an_assignment_is_whole_even_and_stable(
            pools in prop::collection::vec((1..1000u64, 0..6usize), 1..40),
            live in 1..5usize,
        ) {
            let shard = |(number, &(load, matcher)): (usize, _)| Shard {
                pool: format!("p{number}").into(),
                load,
                matcher: Some(format!("m{matcher}")),
            };
            let mut shards: Vec<_> = pools.iter().enumerate().map(shard).collect();
            let live = matchers(live);
            assign(&mut shards, &live);
            let load = |matcher: &String| {
                let own = shards.iter().filter(|shard| shard.matcher.as_ref() == Some(matcher));
                own.map(|shard| shard.load).sum::<u64>()
            };
            let loads: Vec<_> = live.iter().map(load).collect();
            prop_assert_eq!(loads.iter().sum::<u64>(), pools.iter().map(|it| it.0).sum::<u64>());
            let (most, least) = (*loads.iter().max().unwrap(), *loads.iter().min().unwrap());
            prop_assert!(most - least <= (most / 3).max(shards[0].load * 11 / 10));
            let first = shards.clone();
            assign(&mut shards, &live);
            prop_assert_eq!(shards, first);
        }
    }

    #[test]
    fn a_newcomer_takes_its_share_and_no_more_moves() {
        let shard = |number| Shard {
            pool: format!("p{number}").into(),
            load: 10,
            matcher: None,
        };
        let mut shards: Vec<_> = (0..6).map(shard).collect();
        assign(&mut shards, &matchers(2));
        let before = shards.clone();
        assign(&mut shards, &matchers(3));
        assert_eq!(
            shards.iter().zip(&before).filter(|(a, b)| a != b).count(),
            2
        );
        assign(&mut shards, &[]);
        assert!(shards.iter().all(|shard| shard.matcher.is_none()));
    }
}
