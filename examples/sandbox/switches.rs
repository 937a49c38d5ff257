//! The `X-Sandbox` header, which tells the handler how to misbehave.

use std::time::Duration;

use http::{HeaderMap, StatusCode};

/// Keeps a mistyped size from exhausting the machine.
const MAX_BYTES: usize = 1 << 30;

#[derive(Default)]
pub(crate) struct Switches {
    pub(crate) before: Option<Duration>,
    pub(crate) after: Option<Duration>,
    pub(crate) status: Option<StatusCode>,
    pub(crate) refuse: Option<StatusCode>,
    pub(crate) no_effect: bool,
    pub(crate) panic: bool,
    pub(crate) bytes: Option<usize>,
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
            ("before", ms) => self.before = Some(Duration::from_millis(ms.parse().ok()?)),
            ("after", ms) => self.after = Some(Duration::from_millis(ms.parse().ok()?)),
            ("status", status) => self.status = Some(status.parse().ok()?),
            ("refuse", status) => self.refuse = Some(status.parse().ok()?),
            ("no-effect", "") => self.no_effect = true,
            ("panic", "") => self.panic = true,
            ("bytes", size) => self.bytes = Some(size.parse().ok().filter(|&n| n <= MAX_BYTES)?),
            _ => return None,
        }
        Some(())
    }
}
