//! Which matcher plans which pool. No I/O.
//!
//! Every leader works out the whole deal from the same rows, and acts on its own pools' part.

use std::{cmp::Reverse, collections::BTreeMap};

use sluice_model::PoolName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hand {
    pub(crate) pool: PoolName,
    /// Its nodes and the jobs that its matcher sees, and at least one.
    pub(crate) load: u64,
    pub(crate) matcher: Option<String>,
}

/// A move costs a snapshot, so pools stay where they are until loads differ by a third.
pub(crate) fn deal(hands: &mut [Hand], live: &[String]) {
    hands.sort_by_key(|hand| (Reverse(hand.load), hand.pool.clone()));
    let mut loads: BTreeMap<&String, u64> = live.iter().map(|matcher| (matcher, 0)).collect();
    for hand in &mut *hands {
        match hand
            .matcher
            .as_ref()
            .and_then(|matcher| loads.get_mut(matcher))
        {
            Some(load) => *load += hand.load,
            None => hand.matcher = None,
        }
    }
    for hand in hands.iter_mut().filter(|hand| hand.matcher.is_none()) {
        if let Some((&matcher, load)) = loads.iter_mut().min_by_key(|(_, load)| **load) {
            *load += hand.load;
            hand.matcher = Some(matcher.clone());
        }
    }
    let (most, least) = (loads.values().max(), loads.values().min());
    if most
        .zip(least)
        .is_some_and(|(most, least)| 3 * (most - least) > *most)
    {
        while even_out(hands, &mut loads).is_some() {}
    }
}

/// Makes the one move to the lightest matcher that helps most, if any helps by more than a tenth.
fn even_out(hands: &mut [Hand], loads: &mut BTreeMap<&String, u64>) -> Option<()> {
    let (&lightest, &least) = loads.iter().min_by_key(|(_, load)| **load)?;
    let gain = |hand: &Hand| {
        let gap = loads.get(hand.matcher.as_ref()?)? - least;
        let left = gap
            .checked_sub(hand.load)
            .filter(|left| 10 * left > hand.load)?;
        Some(u128::from(left) * u128::from(hand.load))
    };
    let best = hands
        .iter_mut()
        .filter_map(|hand| Some((gain(hand)?, hand)));
    let (_, hand) = best.max_by_key(|(gain, _)| *gain)?;
    *loads.get_mut(&hand.matcher.replace(lightest.clone())?)? -= hand.load;
    *loads.get_mut(lightest)? += hand.load;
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
        fn a_deal_is_whole_even_and_stable(
            pools in prop::collection::vec((1..1000u64, 0..6usize), 1..40),
            live in 1..5usize,
        ) {
            let hand = |(number, &(load, matcher)): (usize, _)| Hand {
                pool: format!("p{number}").into(),
                load,
                matcher: Some(format!("m{matcher}")),
            };
            let mut hands: Vec<_> = pools.iter().enumerate().map(hand).collect();
            let live = matchers(live);
            deal(&mut hands, &live);
            let load = |matcher: &String| {
                let own = hands.iter().filter(|hand| hand.matcher.as_ref() == Some(matcher));
                own.map(|hand| hand.load).sum::<u64>()
            };
            let loads: Vec<_> = live.iter().map(load).collect();
            prop_assert_eq!(loads.iter().sum::<u64>(), pools.iter().map(|it| it.0).sum::<u64>());
            let (most, least) = (*loads.iter().max().unwrap(), *loads.iter().min().unwrap());
            prop_assert!(most - least <= (most / 3).max(hands[0].load * 11 / 10));
            let first = hands.clone();
            deal(&mut hands, &live);
            prop_assert_eq!(hands, first);
        }
    }

    #[test]
    fn a_newcomer_takes_its_share_and_no_more_moves() {
        let hand = |number| Hand {
            pool: format!("p{number}").into(),
            load: 10,
            matcher: None,
        };
        let mut hands: Vec<_> = (0..6).map(hand).collect();
        deal(&mut hands, &matchers(2));
        let before = hands.clone();
        deal(&mut hands, &matchers(3));
        assert_eq!(hands.iter().zip(&before).filter(|(a, b)| a != b).count(), 2);
        deal(&mut hands, &[]);
        assert!(hands.iter().all(|hand| hand.matcher.is_none()));
    }
}
