//! Starts each test once the machine has CPU to spare for it.
//!
//! Most tests mostly wait, so `.cargo/config.toml` gives the runner more threads than a small
//! machine has cores. One test for each core always runs. Any more start only while CPU is idle.
//!
//! With `TEST_TIMES=FILE`, each test that starts processes appends a line to that file: when it
//! started, how long it had waited to, how long it ran (all in seconds), and its name.

use std::{
    cell::OnceCell,
    env,
    fs::{self, File},
    io::Write,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

/// How long the CPUs are watched before each decision.
const SAMPLE: Duration = Duration::from_millis(300);
/// The part of their time that they must have been idle.
const SPARE: f64 = 0.25;

static RUNNING: AtomicUsize = AtomicUsize::new(0);
static FIRST_ASKED: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Blocks until the calling test may start processes. Its later calls return at once.
pub(super) fn until_admitted() {
    thread_local! {
        /// The runner gives each test a thread, so this is dropped when the test ends.
        static TEST: OnceCell<RunningTest> = const { OnceCell::new() };
    }
    TEST.with(|test| {
        test.get_or_init(RunningTest::admit);
    });
}

struct RunningTest {
    name: String,
    asked: Duration,
    started: Duration,
}

impl RunningTest {
    fn admit() -> Self {
        // One at a time, so that each decision sees the load of the test before.
        static DECIDING: Mutex<()> = Mutex::new(());
        let asked = FIRST_ASKED.elapsed();
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let _deciding = DECIDING.lock().unwrap();
        while RUNNING.load(Relaxed) >= cores && idle_fraction().unwrap_or(0.0) < SPARE {}
        RUNNING.fetch_add(1, Relaxed);
        Self {
            name: thread::current().name().unwrap_or_default().into(),
            asked,
            started: FIRST_ASKED.elapsed(),
        }
    }
}

impl Drop for RunningTest {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Relaxed);
        let Some(path) = env::var_os("TEST_TIMES") else {
            return;
        };
        let line = format!(
            "{:.1}\t{:.1}\t{:.1}\t{}\n",
            self.started.as_secs_f64(),
            (self.started - self.asked).as_secs_f64(),
            (FIRST_ASKED.elapsed() - self.started).as_secs_f64(),
            self.name
        );
        let file = File::options().create(true).append(true).open(path);
        let written = file.and_then(|mut file| file.write_all(line.as_bytes()));
        written.expect("cannot write to the file that TEST_TIMES names");
    }
}

/// Watches the CPUs for [`SAMPLE`].
fn idle_fraction() -> Option<f64> {
    let before = idle_and_all_ticks();
    thread::sleep(SAMPLE);
    let ((idle_before, all_before), (idle, all)) = (before?, idle_and_all_ticks()?);
    (all > all_before).then(|| (idle - idle_before) / (all - all_before))
}

/// Waiting for a disk counts as idle.
fn idle_and_all_ticks() -> Option<(f64, f64)> {
    let text = fs::read_to_string("/proc/stat").ok()?;
    // user, nice, system, idle, iowait, irq, softirq and steal
    let fields = text.split_whitespace().skip(1).take(8);
    let ticks: Vec<f64> = fields.map(|it| it.parse().ok()).collect::<Option<_>>()?;
    Some((ticks.get(3)? + ticks.get(4)?, ticks.iter().sum()))
}
