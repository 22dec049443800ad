//! Lets one pod make an image while the others wait, so that a gang pulls once.
//!
//! The maker keeps rewriting a file. A waiter that sees no change for a while takes over, which
//! needs no common clock. Being wrong about that costs a second pull, and nothing else.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::Path,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use crate::files::unique;

const BEAT: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(20);

/// What `find` finds, now or once another pod has made it, or else what `make` makes.
pub(super) async fn find_or_make<T>(
    path: &Path,
    find: impl Fn() -> io::Result<Option<T>>,
    make: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let (mut vigil, mut pause) = (Vigil::default(), FIRST_PAUSE);
    let file = loop {
        if let Some(found) = find()? {
            return Ok(found);
        }
        match File::create_new(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => break made.ok(),
        }
        if vigil.is_over(fs::read(path).unwrap_or_default(), Instant::now()) {
            break File::options().write(true).open(path).ok();
        }
        sleep(pause).await;
        pause = BEAT.min(pause * 5 / 4);
    };
    let _turn = Turn(path);
    // The last maker may have finished just now.
    if let Some(found) = find()? {
        return Ok(found);
    }
    let mut make = std::pin::pin!(make);
    loop {
        if let Some(file) = &file {
            // Without the sync, NFS would keep the write on this node.
            let _ = file
                .write_all_at(unique().as_bytes(), 0)
                .and_then(|()| file.sync_data());
        }
        tokio::select! {
            made = &mut make => return made,
            () = sleep(BEAT) => {}
        }
    }
}

/// What a waiter last read, and since when.
#[derive(Default)]
struct Vigil(Option<(Vec<u8>, Instant)>);

impl Vigil {
    fn is_over(&mut self, beat: Vec<u8>, now: Instant) -> bool {
        self.0.take_if(|(seen, _)| *seen != beat);
        let (_, since) = self.0.get_or_insert((beat, now));
        now - *since >= PATIENCE
    }
}

struct Turn<'a>(&'a Path);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_maker_is_waited_for_and_a_dead_one_is_not() {
        let (mut vigil, start) = (Vigil::default(), Instant::now());
        let looks = [("a", 0), ("b", 30), ("b", 49), ("b", 50)];
        let verdicts =
            looks.map(|(beat, at)| vigil.is_over(beat.into(), start + Duration::from_secs(at)));
        assert_eq!(verdicts, [false, false, false, true]);
    }
}
