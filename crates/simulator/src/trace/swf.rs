//! The Standard Workload Format: a job a line, in 18 numbers, with -1 for what is unknown.

use super::{Column, Record, Trace, similarity_keys};

/// Apart from a job's user and owner, the fields that matter are the first nine.
const FIELDS: [&str; 9] = [
    "job number",
    "submit time",
    "wait time",
    "run time",
    "allocated processors",
    "CPU time",
    "used memory",
    "requested processors",
    "requested time",
];

pub(super) fn read_line(line: &str, trace: &mut Trace) -> Result<(), String> {
    if let Some(comment) = line.trim_start().strip_prefix([';', '#']) {
        read_header(comment, trace);
        return Ok(());
    }
    let mut words = line.split_whitespace();
    let mut numbers = [None; FIELDS.len()];
    for (at, (number, name)) in numbers.iter_mut().zip(FIELDS).enumerate() {
        let Some(word) = words.next() else {
            return Err(format!(
                "only {at} fields; an SWF line has 18, separated by spaces"
            ));
        };
        *number = match word.parse::<f64>() {
            Ok(value) if value.is_finite() => (value >= 0.0).then(|| value.ceil() as i64),
            _ if line.contains('|') => {
                return Err("this is not SWF; is it the output of sacct?".into());
            }
            _ => {
                return Err(format!(
                    "field {} ({name}) is {word:?}, not a number",
                    at + 1
                ));
            }
        };
    }
    let [_, submitted, wait, run, allocated, _, _, requested, limit] = numbers;
    let owner = match trace.column.map(|column| (column, column.swf_field())) {
        None => "",
        Some((column, field)) => (line.split_whitespace().nth(field - 1))
            .ok_or_else(|| format!("there is no field {field} ({column}); an SWF line has 18"))?,
    };
    let user = line.split_whitespace().nth(Column::User.swf_field() - 1);
    let record = Record {
        submitted,
        started: submitted
            .zip(wait)
            .map(|(at, wait)| at.saturating_add(wait)),
        run,
        limit,
        processors: requested.filter(|&count| count > 0).or(allocated),
        similarity_keys: similarity_keys(user.filter(|user| !user.starts_with('-')), None),
    };
    trace.add(record, owner)
}

/// `MaxNodes` is no guide: jobs count processors, and a node may have many.
fn read_header(comment: &str, trace: &mut Trace) {
    if let Some((key, value)) = comment.split_once(':')
        && key.trim().eq_ignore_ascii_case("MaxProcs")
        && let Some(Ok(count @ 1..)) = value.split_whitespace().next().map(str::parse)
    {
        trace.stated_processors = Some(count);
    }
}
