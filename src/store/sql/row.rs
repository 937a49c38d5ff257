//! What goes to a statement and what comes back.

use std::time::{Duration, SystemTime};

use sqlx::{Database, Encode, SqlStr, Type, query::Query};

use crate::store::{Entry, RecordId, StoreError, Version, Write};

/// A bound parameter.
#[derive(Clone, Copy)]
pub(in crate::store) enum Argument<'a> {
    Bytes(&'a [u8]),
    Integer(Option<i64>),
    Flag(bool),
}

impl<'a> From<&'a RecordId> for Argument<'a> {
    fn from(id: &'a RecordId) -> Self {
        Self::Bytes(id.as_str().as_bytes())
    }
}

impl From<Option<Version>> for Argument<'_> {
    fn from(version: Option<Version>) -> Self {
        Self::Integer(version.map(|version| version.to_bits().cast_signed()))
    }
}

impl From<Version> for Argument<'_> {
    fn from(version: Version) -> Self {
        Some(version).into()
    }
}

/// Every write binds the id, version, flag, time to live in milliseconds and record as `$1` to `$5`.
pub(in crate::store) fn write_arguments<'a>(
    id: &'a RecordId,
    write: &'a Write,
    further: &[Argument<'a>],
) -> Vec<Argument<'a>> {
    let first = [
        id.into(),
        write.version().into(),
        Argument::Flag(write.is_unsettled()),
        Argument::Integer(write.millis_to_live()),
        Argument::Bytes(write.bytes()),
    ];
    [&first, further].concat()
}

pub(in crate::store) fn bind<'q, DB: Database>(
    sql: &SqlStr,
    arguments: &[Argument<'q>],
) -> Query<'q, DB, DB::Arguments>
where
    &'q [u8]: Encode<'q, DB> + Type<DB>,
    Option<i64>: Encode<'q, DB> + Type<DB>,
    bool: Encode<'q, DB> + Type<DB>,
{
    arguments.iter().fold(sqlx::query(sql.clone()), |query, argument| match *argument {
        Argument::Bytes(bytes) => query.bind(bytes),
        Argument::Integer(integer) => query.bind(integer),
        Argument::Flag(flag) => query.bind(flag),
    })
}

/// The id, version, unsettled flag, write time, expiry, present time and record. Times are seconds
/// since the Unix epoch.
pub(in crate::store) type Row = (Vec<u8>, i64, bool, f64, Option<f64>, f64, Vec<u8>);

pub(in crate::store) fn entry(row: Row) -> Result<Entry, StoreError> {
    let (_, version, unsettled, written_at, expires_at, now, record) = row;
    let version = Version::from_bits(version.cast_unsigned());
    Ok(Entry::new(record.into(), version, time(written_at)?, time(now)?)
        .with_unsettled(unsettled)
        .with_expiry(expires_at.map(time).transpose()?))
}

fn time(seconds: f64) -> Result<SystemTime, StoreError> {
    // Rounding undoes the error of the floating-point form.
    let micros = (seconds * 1e6).round();
    if !(0.0..1e18).contains(&micros) {
        return Err(StoreError::unavailable("the row has a time that is out of range"));
    }
    Ok(SystemTime::UNIX_EPOCH + Duration::from_micros(micros as u64))
}
