//! The thread that ties a job's spans together across services.

use std::fmt;

/// The span that a job's later spans descend from. Only a job whose trace is sampled has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Trace {
    pub trace_id: u128,
    pub span_id: u64,
}

impl Trace {
    /// Reads a W3C `traceparent`. Absent if it is malformed or not sampled.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let mut hex = |digits: usize| {
            let is_hex = |part: &&str| part.bytes().all(|byte| byte.is_ascii_hexdigit());
            let part = parts.next().filter(|part| part.len() == digits);
            u128::from_str_radix(part.filter(is_hex)?, 16).ok()
        };
        let (_version, trace_id, span_id, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        let span_id = u64::try_from(span_id).ok()?;
        (trace_id != 0 && span_id != 0 && flags & 1 == 1).then_some(Self { trace_id, span_id })
    }
}

/// As a `traceparent`.
impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-01", self.trace_id, self.span_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_sampled_traceparent_is_read() {
        let good = "00-0af7651916cd43dd8448eb211c80319c-00ad6b7169203331-01";
        assert_eq!(Trace::parse(good).unwrap().to_string(), good);
        for bad in [
            "",
            &good[..54],
            &good.replace("-01", "-00"),
            &good.replace("0a", "+a"),
        ] {
            assert_eq!(Trace::parse(bad), None, "{bad}");
        }
    }
}
