//! What goes into a store and what comes out.

use std::{
    cell::Cell,
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use tokio::time::Instant;

/// Tells one write of a record from every other.
///
/// The writer chooses it, so a writer whose reply was lost can recognise its own write. Versions
/// have no order. Their text form is 16 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version(u64);

impl Version {
    /// A version that no write has had. Each thread counts from a random start of its own.
    pub(crate) fn fresh() -> Self {
        thread_local! {
            static NEXT: Cell<u64> =
                Cell::new(getrandom::u64().expect("the operating system gives no random numbers"));
        }
        Self(NEXT.replace(NEXT.get().wrapping_add(1)))
    }

    /// The version that a store kept as `bits`.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The version for a store to keep. All 64 bits count.
    pub const fn to_bits(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for Version {
    type Err = InvalidVersion;

    fn from_str(text: &str) -> Result<Self, InvalidVersion> {
        let mut bytes = [0; 8];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| InvalidVersion(()))?;
        Ok(Self(u64::from_be_bytes(bytes)))
    }
}

/// Text that is not a [`Version`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a version is 16 hex digits")]
pub struct InvalidVersion(());

/// An encoded record, which holds a response and so must not reach a log.
#[derive(Clone)]
struct Opaque(Bytes);

impl fmt::Debug for Opaque {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

/// One of the few groups into which unsettled entries are sorted, so that each can be listed and counted
/// without reading the others. What a group means is the engine's business.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Group(u8);

impl Group {
    /// How many groups there are. They are numbered from zero, which is the default one.
    pub const COUNT: u8 = 8;

    /// The group with this number, if there is one.
    pub const fn new(number: u8) -> Option<Self> {
        if number < Self::COUNT { Some(Self(number)) } else { None }
    }

    /// The number for a store to keep.
    pub const fn number(self) -> u8 {
        self.0
    }
}

/// A record on its way into a store.
#[derive(Clone, Debug)]
pub struct Write {
    bytes: Opaque,
    version: Version,
    life: Life,
    send_by: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
enum Life {
    Unsettled { group: Group, due_in: Option<Duration> },
    Settled(Option<Duration>),
}

impl Write {
    /// The longest time to live, which every store's clock arithmetic can hold.
    const MAX_TIME_TO_LIVE: Duration = Duration::from_secs(1000 * 365 * 24 * 60 * 60);

    /// A record whose operation has not ended, which never expires. It is in the default group, and due
    /// at once.
    pub fn unsettled(bytes: Bytes, version: Version) -> Self {
        Self::scheduled(bytes, version, Group::default(), Some(Duration::ZERO))
    }

    /// An unsettled record in `group`, which is [due](super::Store::due) `due_in` after it is written,
    /// or never.
    pub fn scheduled(
        bytes: Bytes,
        version: Version,
        group: Group,
        due_in: Option<Duration>,
    ) -> Self {
        let due_in = due_in.map(|time| time.min(Self::MAX_TIME_TO_LIVE));
        let life = Life::Unsettled { group, due_in };
        Self { bytes: Opaque(bytes), version, life, send_by: None }
    }

    /// A settled record, which expires `time_to_live` after it is written, or never.
    pub fn settled(bytes: Bytes, version: Version, time_to_live: Option<Duration>) -> Self {
        let time_to_live = time_to_live.map(|time| time.min(Self::MAX_TIME_TO_LIVE));
        Self { bytes: Opaque(bytes), version, life: Life::Settled(time_to_live), send_by: None }
    }

    /// Marks this write as a new claim, which is not worth sending after `deadline`.
    #[must_use]
    pub fn with_send_by(mut self, deadline: Instant) -> Self {
        self.send_by = Some(deadline);
        self
    }

    /// For a new claim, when to stop waiting for a connection and fail with
    /// [`StoreError::not_sent`](super::StoreError::not_sent). It is a little before the caller stops
    /// waiting.
    ///
    /// Every other write is `None`: it belongs to work that has begun, and should go first.
    pub fn send_by(&self) -> Option<Instant> {
        self.send_by
    }

    /// The encoded record.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes.0
    }

    /// The version that the entry has after this write.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether [`Query::unsettled_only`](super::Query::unsettled_only) lists the entry.
    pub fn is_unsettled(&self) -> bool {
        matches!(self.life, Life::Unsettled { .. })
    }

    /// The group of an unsettled entry. It replaces any earlier one, and a settled entry has none.
    pub fn group(&self) -> Option<Group> {
        match self.life {
            Life::Unsettled { group, .. } => Some(group),
            Life::Settled(_) => None,
        }
    }

    /// How long after this write the entry is [due](super::Store::due), at most 1,000 years; `None` is
    /// never, as for every settled entry. It replaces any earlier due time. A store with a coarser
    /// clock rounds up.
    pub fn due_in(&self) -> Option<Duration> {
        match self.life {
            Life::Unsettled { due_in, .. } => due_in,
            Life::Settled(_) => None,
        }
    }

    /// How long after this write the entry expires, at most 1,000 years; `None` is never. It
    /// replaces any earlier expiry. A store with a coarser clock rounds up.
    pub fn time_to_live(&self) -> Option<Duration> {
        match self.life {
            Life::Unsettled { .. } => None,
            Life::Settled(time_to_live) => time_to_live,
        }
    }
}

/// A record as a store holds it.
#[derive(Clone, Debug)]
pub struct Entry {
    bytes: Opaque,
    version: Version,
    written_at: SystemTime,
    now: SystemTime,
    unsettled: bool,
    expires_at: Option<SystemTime>,
}

impl Entry {
    /// A settled entry that never expires. Both times are by the store's clock: that of the last
    /// write, and that of this reading.
    pub fn new(bytes: Bytes, version: Version, written_at: SystemTime, now: SystemTime) -> Self {
        Self { bytes: Opaque(bytes), version, written_at, now, unsettled: false, expires_at: None }
    }

    /// Sets the flag that [`Write::is_unsettled`] gave.
    #[must_use]
    pub fn with_unsettled(mut self, unsettled: bool) -> Self {
        self.unsettled = unsettled;
        self
    }

    /// Sets when the entry expires.
    #[must_use]
    pub fn with_expiry(mut self, expires_at: Option<SystemTime>) -> Self {
        self.expires_at = expires_at;
        self
    }

    /// The encoded record.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes.0
    }

    /// The version of the last write.
    pub fn version(&self) -> Version {
        self.version
    }

    /// When the last write happened, by the store's clock.
    pub fn written_at(&self) -> SystemTime {
        self.written_at
    }

    /// When this entry was read, by the store's clock.
    pub fn now(&self) -> SystemTime {
        self.now
    }

    /// Whether the record is in flight or unknown.
    pub fn is_unsettled(&self) -> bool {
        self.unsettled
    }

    /// When the entry expires, by the store's clock.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.expires_at
    }

    /// The same, holding on to none of the record.
    pub(crate) fn without_bytes(self) -> Self {
        Self { bytes: Opaque(Bytes::new()), ..self }
    }

    /// The time since the last write; zero if the store's clock has stepped back.
    pub(crate) fn age(&self) -> Duration {
        self.now.duration_since(self.written_at).unwrap_or_default()
    }
}

/// What became of a conditional write.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub enum Written {
    /// The condition held, and the write is kept.
    Applied,
    /// The condition did not hold and nothing changed. This is what is there instead. An insert
    /// that gets `None` is tried again.
    Mismatch(Option<Entry>),
    /// Nothing changed, because an open transaction holds the id. Only a store whose records can
    /// share a handler's transaction answers so, and never to a write over an unsettled entry.
    Locked,
}
