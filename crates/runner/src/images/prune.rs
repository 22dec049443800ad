//! Keeps the cache to its size, without ever deleting an image that a pod uses.
//!
//! A pod first *claims* an image, and then checks that it is not *doomed*. Pruning first dooms an
//! image, and one round later deletes it unless it is claimed. So at least one of the two sees
//! the other. A claim is in the pod's private directory, and so lasts until the pod has ended, or
//! the bridge has given it up for lost with its node.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, File},
    io,
    path::Path,
    time::SystemTime,
};

use super::listing::{CLAIM_PREFIX, CONFIG_FILE, Item, Kind, Listing};
use crate::files::{if_present, remove_tree, replace, tree_bytes};

/// In an image: its size, so that it is measured once.
const SIZE_FILE: &str = "size";

/// What the pods that have not ended may be using.
#[derive(Default)]
pub(crate) struct ImageClaims {
    stems: HashSet<String>,
    /// Whether a pod has started without a claim, as those of version 0.1.0 do.
    silent_pod: bool,
}

impl ImageClaims {
    /// Adds a pod, whose private directory holds `names`.
    pub(crate) fn add(&mut self, names: &BTreeSet<String>, has_started: bool) {
        let stems = names
            .iter()
            .filter_map(|name| name.strip_prefix(CLAIM_PREFIX));
        let stems: Vec<_> = stems.map(str::to_owned).collect();
        self.silent_pod |= has_started && stems.is_empty();
        self.stems.extend(stems);
    }

    fn cover(&self, item: &Item) -> bool {
        self.stems.contains(&item.stem) || (self.silent_pod && item.stem == item.key())
    }
}

/// One round. An item that cannot be dealt with does not hold up the others.
pub(crate) fn prune(
    directory: &Path,
    limit_bytes: u64,
    claims: impl FnOnce() -> io::Result<ImageClaims>,
) -> io::Result<()> {
    let listing = Listing::read(directory)?;
    let kept = listing
        .usable(Kind::Image)
        .chain(listing.usable(Kind::Layers));
    let mut kept: Vec<_> = kept.map(|item| (measure(directory, item), item)).collect();
    let mut total: u64 = kept.iter().map(|((_, bytes), _)| bytes).sum();
    let partials: Vec<_> = listing.usable(Kind::Partial).collect();
    let dooms: Vec<_> = listing.all(Kind::Doom).collect();
    let mut outcomes: Vec<_> = listing
        .all(Kind::Trash)
        .map(|item| remove_tree(&item.path(directory)))
        .collect();
    if total > limit_bytes || !partials.is_empty() || !dooms.is_empty() {
        let claims = claims()?;
        outcomes.extend(
            dooms
                .iter()
                .map(|doom| carry_out(directory, &listing, doom, &claims)),
        );
        // A pull by version 0.1.0 shares its stem with what it keeps, which is not to go with it.
        let is_kept = |stem: &str| kept.iter().any(|(_, item)| item.stem == stem);
        let (shared, mut victims): (Vec<_>, Vec<_>) = partials
            .into_iter()
            .filter(|item| !claims.cover(item))
            .partition(|item| is_kept(&item.stem));
        outcomes.extend(shared.iter().map(|item| remove_tree(&item.path(directory))));
        kept.sort();
        for ((_, bytes), item) in kept {
            if total > limit_bytes && !claims.cover(item) {
                total -= bytes;
                victims.push(item);
            }
        }
        let doom = |item: &Item| File::create(item.as_kind(Kind::Doom).path(directory)).map(drop);
        outcomes.extend(victims.into_iter().map(doom));
    }
    outcomes.into_iter().collect()
}

/// When it was last used, and its size.
fn measure(directory: &Path, item: &Item) -> (Option<SystemTime>, u64) {
    let path = item.path(directory);
    let time = |path: &Path| path.metadata().and_then(|about| about.modified()).ok();
    if item.kind != Kind::Image {
        return (time(&path), tree_bytes(&path));
    }
    let note = path.join(SIZE_FILE);
    let noted = fs::read_to_string(&note)
        .ok()
        .and_then(|text| text.parse().ok());
    let bytes = noted.unwrap_or_else(|| {
        let bytes = tree_bytes(&path);
        let _ = replace(&note, bytes.to_string().as_bytes());
        bytes
    });
    (time(&path.join(CONFIG_FILE)), bytes)
}

/// Carries out or lifts a doom from an earlier round.
fn carry_out(
    directory: &Path,
    listing: &Listing,
    doom: &Item,
    claims: &ImageClaims,
) -> io::Result<()> {
    let items = [Kind::Image, Kind::Layers, Kind::Partial].map(|kind| doom.as_kind(kind));
    let items: Vec<_> = items.iter().filter(|item| listing.has(item)).collect();
    // A doom outlasts its image by a round, for a pod whose listing is under way.
    if items.is_empty() || claims.cover(doom) {
        return if_present(fs::remove_file(doom.path(directory))).map(drop);
    }
    for item in items {
        // Renamed first, so that a crash leaves no half of an image under its name.
        let trash = Item::new(item.key(), Kind::Trash).path(directory);
        if_present(fs::rename(item.path(directory), &trash))?;
        remove_tree(&trash)?;
    }
    if_present(fs::remove_file(doom.as_kind(Kind::Lock).path(directory)))?;
    if listing.find(doom.key(), Kind::Image).is_none() {
        for pointer in listing.all(Kind::Pointer).map(|item| item.path(directory)) {
            if if_present(fs::read(&pointer))?.is_some_and(|key| key == doom.key().as_bytes()) {
                if_present(fs::remove_file(pointer))?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::files::list;

    struct Cache(tempfile::TempDir);

    impl Cache {
        /// An image of 100 bytes that was last used at second `used`.
        fn add(&self, item: Item, used: u64) -> Item {
            let path = item.path(self.0.path());
            fs::create_dir(&path).unwrap();
            fs::write(path.join(SIZE_FILE), "100").unwrap();
            let config = File::create(path.join(CONFIG_FILE)).unwrap();
            config
                .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(used))
                .unwrap();
            item
        }

        /// One round, beside a running pod that has claimed these.
        fn prune(&self, limit_bytes: u64, claimed: &[&Item]) -> Listing {
            let names = claimed
                .iter()
                .map(|item| format!("{CLAIM_PREFIX}{}", item.stem));
            let mut claims = ImageClaims::default();
            claims.add(&names.collect(), true);
            prune(self.0.path(), limit_bytes, || Ok(claims)).unwrap();
            Listing::read(self.0.path()).unwrap()
        }
    }

    fn key(digit: u64) -> String {
        digit.to_string().repeat(64)
    }

    #[test]
    fn the_least_recently_used_go_unless_they_are_claimed_even_late() {
        let cache = Cache(tempfile::tempdir().unwrap());
        let [running, late, idle, recent] =
            [4, 3, 2, 1].map(|n| cache.add(Item::new(&key(n), Kind::Image), 10 - n));
        let listing = cache.prune(200, &[&running]);
        assert_eq!(
            Vec::from_iter(listing.usable(Kind::Image)),
            [&recent, &running]
        );
        assert!(listing.has(&late) && listing.has(&idle));

        // Its pod looked before it could see the doom.
        let listing = cache.prune(300, &[&running, &late]);
        assert_eq!(
            Vec::from_iter(listing.usable(Kind::Image)),
            [&recent, &late, &running]
        );
        assert!(!listing.has(&idle));
        cache.prune(300, &[&running]);
        assert_eq!(list(cache.0.path()).unwrap().len(), 3);
    }

    #[test]
    fn an_unfinished_pull_goes_once_its_pod_has() {
        let cache = Cache(tempfile::tempdir().unwrap());
        let [live, dead] = [1, 1].map(|n| cache.add(Item::new(&key(n), Kind::Partial), 0));
        cache.prune(u64::MAX, &[&live]);
        let listing = cache.prune(u64::MAX, &[&live]);
        assert!(listing.has(&live) && !listing.has(&dead));
    }

    #[test]
    fn a_pod_without_claims_protects_the_images_of_the_first_version() {
        let cache = Cache(tempfile::tempdir().unwrap());
        let old = cache.add(Item::shared(&key(1), Kind::Image), 0);
        let new = cache.add(Item::new(&key(2), Kind::Image), 1);
        let pointer = Item::shared(&key(3), Kind::Pointer);
        fs::write(pointer.path(cache.0.path()), old.key()).unwrap();
        cache.prune(0, &[]);
        let listing = cache.prune(0, &[]);
        assert!(listing.has(&old) && listing.has(&pointer) && !listing.has(&new));
        for _ in 0..3 {
            cache.prune(0, &[&new]);
        }
        assert_eq!(list(cache.0.path()).unwrap().len(), 0);
    }
}
