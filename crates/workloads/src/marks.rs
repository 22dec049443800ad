//! The annotations that tie an object to a submitted job, and to a trace.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use sluice_model::{Attempt, Ticket, Trace};

use crate::keys::{TICKET, TRACE};

const LONGEST_TOKEN: usize = 48;

/// The value of [`TICKET`].
pub fn ticket_text(ticket: &Ticket) -> String {
    format!("{}.{}", ticket.token, ticket.attempt.0)
}

/// An object's ticket. One that Sluice would never write counts as none.
pub fn ticket(meta: &ObjectMeta) -> Option<Ticket> {
    let (token, attempt) = meta.annotations.as_ref()?.get(TICKET)?.split_once('.')?;
    let attempt = Attempt(attempt.parse().ok()?);
    let is_legal = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_token = (1..=LONGEST_TOKEN).contains(&token.len()) && token.chars().all(is_legal);
    is_token.then(|| Ticket {
        token: token.into(),
        attempt,
    })
}

/// Gödel's comes first, since the webhook begins a trace where it finds none of ours.
pub fn trace(meta: &ObjectMeta) -> Option<Trace> {
    crate::godel::trace(meta).or_else(|| Trace::parse(meta.annotations.as_ref()?.get(TRACE)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_ticket_is_read() {
        let read = |text: &str| {
            ticket(&ObjectMeta {
                annotations: Some([(TICKET.into(), text.into())].into()),
                ..ObjectMeta::default()
            })
        };
        assert_eq!(ticket_text(&read("7-ab.2").unwrap()), "7-ab.2");
        let long = format!("{}.1", "a".repeat(49));
        for bad in ["", "ab", ".1", "ab.", "ab.-1", "a.b.1", "A\0.1", &long] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }
}
