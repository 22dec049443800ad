//! One random change to text, bytes or JSON.

use std::ops::Range;

use rand::{RngExt, rngs::StdRng};
use serde_json::{Value, json};

pub(crate) type Random = StdRng;

/// No case grows much past this, so that a quadratic parser is slow without being endless.
pub(crate) const LONGEST: usize = 16 << 10;

const NUMBERS: &str = "0 1 -1 -0 +1 007 60 255 256 65535 65536 1000000 2147483647 2147483648 \
    -2147483648 4294967295 4294967296 253402300800 9007199254740993 9223372036854775 \
    9223372036854775807 9223372036854775808 -9223372036854775808 18446744073709551615 \
    18446744073709551616 170141183460469231731687303715884105727 \
    999999999999999999999999999999999999999999 0.5 .5 5. 0.0000000000000000000000000001 1e18 1e308 \
    1e-308 1e2147483647 1e-2147483648 NaN inf -inf 0x10 ٣ ²";

const WORDS: &[&str] = &[
    "",
    " ",
    "\t",
    "\n",
    "\r\n",
    "\r",
    "\0",
    "\u{1b}[2J",
    "é",
    "€",
    "😀",
    "İ",
    "ß",
    "\u{301}",
    "\u{a0}",
    "\u{2028}",
    "\u{202e}",
    "\u{feff}",
    "\u{ffff}",
    "..",
    "../",
    "--",
    "---\n",
    "%ff",
    "%00",
    "$(",
    "$$",
    "&a ",
    "*a",
    "null",
    "[]",
    "{}",
];

const MARKS: &[u8] = br##"!"#$%&'()*+,-./:;<=>?@[\]^_`{|}~"##;

pub(crate) const INTEGERS: &[i64] = &[
    0,
    1,
    2,
    -1,
    255,
    1 << 16,
    1_000_000,
    i32::MAX as i64,
    i32::MIN as i64,
    u32::MAX as i64,
    1 << 32,
    i64::MAX / 1000,
    i64::MAX,
    i64::MIN,
];

pub(crate) fn pick<T: Copy>(random: &mut Random, items: &[T]) -> T {
    items[random.random_range(..items.len())]
}

fn number(random: &mut Random) -> &'static str {
    pick(random, &Vec::from_iter(NUMBERS.split(' ')))
}

/// Mostly short, and sometimes all the rest.
fn span(random: &mut Random, length: usize) -> Range<usize> {
    let start = random.random_range(..=length);
    let longest = pick(random, &[0, 1, 1, 4, 16, length]);
    start..start + random.random_range(..=longest.min(length - start))
}

/// A whole run of bytes of one kind.
fn run_of(random: &mut Random, case: &[u8], is_in: fn(&u8) -> bool) -> Range<usize> {
    let is_start = |&at: &usize| is_in(&case[at]) && (at == 0 || !is_in(&case[at - 1]));
    let starts: Vec<_> = (0..case.len()).filter(is_start).collect();
    if starts.is_empty() {
        return span(random, case.len());
    }
    let start = pick(random, &starts);
    start..start + case[start..].iter().take_while(|byte| is_in(byte)).count()
}

pub(crate) fn text(random: &mut Random, case: &str) -> String {
    String::from_utf8_lossy(&edit(random, case.as_bytes())).into_owned()
}

fn edit(random: &mut Random, case: &[u8]) -> Vec<u8> {
    let here = span(random, case.len());
    let word = run_of(random, case, u8::is_ascii_alphanumeric);
    let (old, new): (_, Vec<u8>) = match random.random_range(0..10) {
        0..3 => (
            run_of(random, case, u8::is_ascii_digit),
            number(random).into(),
        ),
        3 => (here, pick(random, WORDS).into()),
        4 => (here, vec![pick(random, MARKS)]),
        5 => (word, pick(random, WORDS).into()),
        6 => (
            word,
            case[run_of(random, case, u8::is_ascii_alphanumeric)].into(),
        ),
        7 => (here, case[span(random, case.len())].into()),
        8 => (here, Vec::new()),
        _ => {
            let room = LONGEST.saturating_sub(case.len()) / here.len().max(1);
            let times = pick(random, &[2, 2, 3, 70, 300, LONGEST]).min(room);
            (here.clone(), case[here].repeat(times))
        }
    };
    let mut case = [&case[..old.start], &new, &case[old.end..]].concat();
    case.truncate(4 * LONGEST);
    case
}

/// Most changes keep the length, since binary formats hold offsets.
pub(crate) fn bytes(random: &mut Random, case: &[u8]) -> Vec<u8> {
    let integer = pick(random, INTEGERS);
    let new: Vec<u8> = match random.random_range(0..5) {
        0 => vec![random.random()],
        1 => integer.to_le_bytes()[..pick(random, &[1_usize, 2, 4, 8])].into(),
        2 => integer.to_be_bytes()[pick(random, &[0_usize, 4, 6, 7])..].into(),
        _ => return edit(random, case),
    };
    let (start, mut case) = (random.random_range(..=case.len()), case.to_vec());
    for (old, new) in case[start..].iter_mut().zip(new) {
        *old = new;
    }
    case
}

pub(crate) fn json(random: &mut Random, case: &Value) -> Value {
    let mut places = Vec::new();
    pointers(case, String::new(), &mut places);
    let mut place = || &places[random.random_range(..places.len())];
    let (target, donor) = (place(), case.pointer(place()));
    let mut mutant = case.clone();
    if let (Some(value), Some(donor)) = (mutant.pointer_mut(target), donor) {
        change(random, value, donor, places.len() < 1000);
    }
    mutant
}

fn pointers(value: &Value, here: String, all: &mut Vec<String>) {
    for (key, value) in value.as_object().into_iter().flatten() {
        let key = key.replace('~', "~0").replace('/', "~1");
        pointers(value, format!("{here}/{key}"), all);
    }
    for (index, value) in value.as_array().into_iter().flatten().enumerate() {
        pointers(value, format!("{here}/{index}"), all);
    }
    all.push(here);
}

fn change(random: &mut Random, value: &mut Value, donor: &Value, may_grow: bool) {
    match (random.random_range(0..10), value) {
        (0, value) if may_grow => *value = donor.clone(),
        (1, value) => {
            let others = [json!(null), json!(""), json!([]), json!({}), json!(1e308)];
            *value = others[random.random_range(..others.len())].clone();
        }
        (_, Value::String(old)) => *old = text(random, old),
        (_, Value::Bool(old)) => *old = !*old,
        (2, Value::Number(old)) => *old = u64::MAX.into(),
        (_, Value::Array(items)) if !items.is_empty() => {
            let item = items.remove(random.random_range(..items.len()));
            let times = if may_grow {
                pick(random, &[0, 1, 2, 9])
            } else {
                0
            };
            items.extend(vec![item; times]);
        }
        (_, Value::Object(fields)) if !fields.is_empty() => {
            let key = fields.keys().nth(random.random_range(..fields.len()));
            let key = key.cloned().unwrap_or_default();
            if let (Some(value), true) = (fields.remove(&key), random.random()) {
                fields.insert(text(random, &key), value);
            }
        }
        (_, value) => *value = pick(random, INTEGERS).into(),
    }
}
