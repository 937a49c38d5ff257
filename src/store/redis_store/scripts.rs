//! The Lua scripts. Times in their replies are microseconds since the Unix epoch.
//!
//! A script touches only the keys that it is given. While a cluster moves a slot, the server runs it
//! only where all of those are, and any other key might seem to be gone.

use std::sync::LazyLock;

use redis::{FromRedisValue, ParsingError, Value};

pub(super) struct Script {
    pub(super) source: &'static str,
    pub(super) hash: String,
}

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().to_owned() }
    }
}

/// A longer value is read apart from all else. The scripts spell this number out.
pub(super) const LARGE: usize = 65_536;

/// Sets `old` to the first key's value, or to `false`. Of a large value it takes just enough to show
/// that it is large, because a copy of 4 MiB holds up the server for milliseconds. `GET` tells an
/// absent key from an empty one, and serves where an ACL has no `GETRANGE`.
macro_rules! peek {
    () => {
        "local old = redis.pcall('GETRANGE', KEYS[1], '0', '65536')
if old == '' or type(old) == 'table' then old = redis.call('GET', KEYS[1]) end
"
    };
}

/// Keys: the record. Returns what is there, as [`Found`] reads it.
pub(super) static READ: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        peek!(),
        "if not old then return 0 elseif #old > 65536 then return 1 end
local time = redis.call('TIME')
return old .. struct.pack('>I8', time[1] * 1e6 + time[2])",
    ))
});

/// As [`READ`], but it gives a large value too.
pub(super) static READ_WHOLE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local value, time = redis.call('GET', KEYS[1]), redis.call('TIME')
return value and value .. struct.pack('>I8', time[1] * 1e6 + time[2]) or 0",
    )
});

/// Keys: the record and `unsettled`; for a settled record `settled`; for one that expires `expiring`.
/// Arguments: the id, the expected stamp or nothing, the head, the record, the milliseconds to live.
/// Returns nil, or on a mismatch what is there.
///
/// A full server refuses a script only at its first write, and never at a `ZREM`. So it refuses a
/// new record before anything has changed, and still lets a claim be renewed and settled.
pub(super) static WRITE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        peek!(),
        "local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
if old then
  if ARGV[2] == '' or #old < 29 or old:sub(1, 12) ~= ARGV[2] then
    return #old > 65536 and 1 or old .. struct.pack('>I8', now)
  end
  redis.call('ZREM', KEYS[2], ARGV[1])
elseif ARGV[2] ~= '' then
  return 0
end
redis.call('ZADD', KEYS[3] or KEYS[2], '0', ARGV[1])
if KEYS[4] then
  local expiry = math.ceil(now / 1000) + ARGV[5]
  local text = string.format('%d', expiry)
  redis.call('ZADD', KEYS[4], text, ARGV[1])
  redis.call('SET', KEYS[1], ARGV[3] .. struct.pack('>I8I8', now, expiry) .. ARGV[4], 'PXAT', text)
else
  redis.call('SET', KEYS[1], ARGV[3] .. struct.pack('>I8I8', now, 0) .. ARGV[4])
end",
    ))
});

/// Keys: the record and the three indexes. Arguments: the id and the expected stamp.
/// Returns as [`WRITE`] does.
pub(super) static REMOVE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        peek!(),
        "if not old then return 0 end
if #old < 29 or old:sub(1, 12) ~= ARGV[2] then
  local time = redis.call('TIME')
  return #old > 65536 and 1 or old .. struct.pack('>I8', time[1] * 1e6 + time[2])
end
redis.call('DEL', KEYS[1])
for index = 2, 4 do redis.call('ZREM', KEYS[index], ARGV[1]) end",
    ))
});

/// Keys: an index. Arguments: two exclusive bounds and a limit. Returns the first ids between them.
///
/// It is a script so that a cluster's client never sends it to a replica.
pub(super) static IDS: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "return redis.call('ZRANGEBYLEX', KEYS[1], '(' .. ARGV[1], '(' .. ARGV[2], 'LIMIT', 0, ARGV[3])",
    )
});

/// Keys: `expiring`. Arguments: a limit. Returns the first ids whose time has come.
pub(super) static DUE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
return redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, ARGV[1])",
    )
});

/// Keys: the three indexes, and records. Arguments: the records' ids.
/// Takes the records that are gone out of every index, and those without an expiry out of `expiring`.
/// Returns how many ids left `expiring`, and how many of those were gone.
pub(super) static TIDY: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local done, expired = 0, 0
for n, id in ipairs(ARGV) do
  local life = redis.call('PTTL', KEYS[n + 3])
  local left = life < 0 and redis.call('ZREM', KEYS[3], id) or 0
  done = done + left
  if life == -2 then
    redis.call('ZREM', KEYS[1], id)
    redis.call('ZREM', KEYS[2], id)
    expired = expired + left
  end
end
return {done, expired}",
    )
});

/// What a script found under a record's key.
pub(super) enum Found {
    /// The reply 0.
    Nothing,
    /// The reply 1: a value longer than [`LARGE`], which would hold up the replies behind it.
    Large,
    /// The value, and then the time as 8 big-endian bytes. One string is the cheapest reply to parse.
    Value(Vec<u8>, u64),
}

impl FromRedisValue for Found {
    fn from_redis_value(reply: Value) -> Result<Self, ParsingError> {
        match reply {
            Value::Int(0) => Ok(Self::Nothing),
            Value::Int(1) => Ok(Self::Large),
            Value::BulkString(mut value) => {
                let now = u64::from_be_bytes(*value.last_chunk().ok_or("the reply has no time")?);
                value.truncate(value.len() - 8);
                Ok(Self::Value(value, now))
            }
            _ => Err("the reply is not the script's".into()),
        }
    }
}
