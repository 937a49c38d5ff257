//! The `X-Sandbox` header, which tells the handler how to misbehave.

use http::{HeaderMap, StatusCode};

use crate::{pauses::Pause, streams::Items};

/// Keeps a mistyped size from exhausting the machine.
const MAX_BYTES: usize = 1 << 30;

#[derive(Default)]
pub(crate) struct Switches {
    pub(crate) before: Option<Pause>,
    pub(crate) after: Option<Pause>,
    pub(crate) status: Option<StatusCode>,
    pub(crate) refuse: Option<StatusCode>,
    pub(crate) no_effect: bool,
    pub(crate) panic: bool,
    pub(crate) bytes: Option<usize>,
    pub(crate) items: Option<Items>,
}

impl Switches {
    pub(crate) fn parse(headers: &HeaderMap) -> Result<Self, String> {
        let mut switches = Self::default();
        for line in headers.get_all("x-sandbox") {
            let line = String::from_utf8_lossy(line.as_bytes()).to_ascii_lowercase();
            for switch in line.split(',').map(str::trim).filter(|switch| !switch.is_empty()) {
                switches
                    .set(switch)
                    .ok_or(format!("X-Sandbox: {switch:?} is not a valid switch"))?;
            }
        }
        Ok(switches)
    }

    fn set(&mut self, switch: &str) -> Option<()> {
        let (name, value) = switch.split_once('=').unwrap_or((switch, ""));
        match (name.trim(), value.trim()) {
            ("before", pause) => self.before = Some(Pause::parse(pause)?),
            ("after", pause) => self.after = Some(Pause::parse(pause)?),
            ("status", status) => self.status = Some(final_status(status)?),
            ("refuse", status) => self.refuse = Some(final_status(status)?),
            ("no-effect", "") => self.no_effect = true,
            ("panic", "") => self.panic = true,
            ("bytes", size) => self.bytes = Some(size.parse().ok().filter(|&n| n <= MAX_BYTES)?),
            ("lines", count) => self.items = Some(Items::Lines(count.parse().ok()?)),
            ("events", count) => self.items = Some(Items::Events(count.parse().ok()?)),
            _ => return None,
        }
        Some(())
    }
}

fn final_status(text: &str) -> Option<StatusCode> {
    text.parse().ok().filter(|status: &StatusCode| !status.is_informational())
}
