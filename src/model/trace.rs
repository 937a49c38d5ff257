//! The place of an operation's first request in a distributed trace.

use std::fmt;

/// What a `traceparent` header of W3C Trace Context says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TraceParent {
    pub(crate) trace_id: [u8; 16],
    pub(crate) span_id: [u8; 8],
    pub(crate) flags: u8,
}

impl TraceParent {
    /// Gives `None` for an invalid header, which the standard says to ignore.
    pub(crate) fn parse(header: &[u8]) -> Option<Self> {
        let mut parts = header.trim_ascii().split(|&byte| byte == b'-');
        let [version] = decode(parts.next()?)?;
        let (trace_id, span_id) = (decode(parts.next()?)?, decode(parts.next()?)?);
        let [flags] = decode(parts.next()?)?;
        // Only a later version may have further parts.
        let is_whole = version != 0xff && (version != 0 || parts.next().is_none());
        let has_ids = trace_id != [0; 16] && span_id != [0; 8];
        (is_whole && has_ids).then_some(Self { trace_id, span_id, flags })
    }
}

fn decode<const N: usize>(digits: &[u8]) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    hex::decode_to_slice(digits, &mut bytes).ok().map(|()| bytes)
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (trace_id, span_id) = (hex::encode(self.trace_id), hex::encode(self.span_id));
        write!(f, "00-{trace_id}-{span_id}-{:02x}", self.flags)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_read_as_it_is_sent_or_ignored() {
        let (trace, span) = ("5c".repeat(16), "e1".repeat(8));
        let clean = format!("00-{trace}-{span}-01");
        let read = |text: &str| TraceParent::parse(text.as_bytes()).map(|it| it.to_string());
        for same in
            [&clean, &format!(" {} ", clean.to_uppercase()), &format!("07-{trace}-{span}-01-x")]
        {
            assert_eq!(read(same).as_ref(), Some(&clean), "{same}");
        }
        for invalid in [
            String::new(),
            format!("{clean}-x"),
            format!("ff-{trace}-{span}-01"),
            format!("00-{trace}-{span}"),
            format!("00-{trace}0-{span}-01"),
            format!("00-{}-{span}-01", "0".repeat(32)),
            format!("00-{trace}-{}-01", "0".repeat(16)),
        ] {
            assert_eq!(read(&invalid), None, "{invalid}");
        }
    }
}
