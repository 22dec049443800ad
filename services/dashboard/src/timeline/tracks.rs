//! Stacks the bars of one node so that none hides another.

use std::ops::Range;

/// A bar takes `tracks` of the `of` into which its part of the row is divided.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Band {
    pub(super) tracks: Range<usize>,
    pub(super) of: usize,
}

/// `bars` are in order of start. Those that would need more than `most` tracks have no place.
pub(super) fn stack(bars: &[Range<f64>], most: usize) -> Vec<Option<Band>> {
    let mut places = vec![None; bars.len()];
    let mut tracks: Vec<Vec<usize>> = Vec::new();
    for (index, bar) in bars.iter().enumerate() {
        let is_free =
            |track: &Vec<usize>| track.last().is_none_or(|&last| bars[last].end <= bar.start);
        if tracks.iter().all(is_free) {
            spread(bars, &std::mem::take(&mut tracks), &mut places);
        }
        match tracks.iter().position(is_free) {
            Some(free) => tracks[free].push(index),
            None if tracks.len() < most => tracks.push(vec![index]),
            None => {}
        }
    }
    spread(bars, &tracks, &mut places);
    places
}

/// Lets each bar of a run of overlapping ones grow into the tracks below that are empty beside it.
fn spread(bars: &[Range<f64>], tracks: &[Vec<usize>], places: &mut [Option<Band>]) {
    for (first, track) in tracks.iter().enumerate() {
        for &index in track {
            let bar = &bars[index];
            let overlaps =
                |&other: &usize| bars[other].start < bar.end && bar.start < bars[other].end;
            let below = tracks[first + 1..].iter();
            let empty = below
                .take_while(|track| !track.iter().any(overlaps))
                .count();
            places[index] = Some(Band {
                tracks: first..first + 1 + empty,
                of: tracks.len(),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_share_a_row_only_while_they_overlap() {
        let bars = [0.0..9.0, 1.0..3.0, 2.0..4.0, 2.5..3.0, 5.0..8.0, 9.0..12.0];
        let place = |tracks, of| Some(Band { tracks, of });
        let expected = [
            place(0..1, 3),
            place(1..2, 3),
            place(2..3, 3),
            None,
            place(1..3, 3),
            place(0..1, 1),
        ];
        assert_eq!(stack(&bars, 3), expected);
    }
}
