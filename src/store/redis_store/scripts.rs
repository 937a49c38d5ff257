//! The Lua scripts. Times in their replies are microseconds since the Unix epoch.
//!
//! A script that writes touches only the keys that it is given. While a cluster moves a slot, the
//! server runs it only where all of those are, and any other key might seem to be gone.

use std::sync::LazyLock;

use redis::{FromRedisValue, ParsingError, Value};

use crate::store::Group;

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
/// absent key from an empty one.
macro_rules! peek {
    () => {
        "local old = redis.call('GETRANGE', KEYS[1], '0', '65536')
if old == '' then old = redis.call('GET', KEYS[1]) end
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

/// Keys: the record, `unsettled` and `due`; for a settled record `settled`; for one that expires
/// `expiring`. Arguments: the id, the expected stamp or nothing, the head, the record, and any
/// milliseconds to live or microseconds until it is due.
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
  local flag = old:sub(13, 13)
  redis.call('ZREM', KEYS[2], ARGV[1], '\\255' .. flag .. ARGV[1])
  if KEYS[4] and flag ~= '\\0' then redis.call('ZREM', KEYS[3], ARGV[1]) end
elseif ARGV[2] ~= '' then
  return 0
end
if KEYS[4] then
  redis.call('ZADD', KEYS[4], '0', ARGV[1])
else
  redis.call('ZADD', KEYS[2], '0', ARGV[1], '0', '\\255' .. ARGV[3]:sub(13) .. ARGV[1])
  redis.call('ZADD', KEYS[3], ARGV[5] and string.format('%d', now + ARGV[5]) or 'inf', ARGV[1])
end
if KEYS[5] then
  local expiry = math.ceil(now / 1000) + ARGV[5]
  local text = string.format('%d', expiry)
  redis.call('ZADD', KEYS[5], text, ARGV[1])
  redis.call('SET', KEYS[1], ARGV[3] .. struct.pack('>I8I8', now, expiry) .. ARGV[4], 'PXAT', text)
else
  redis.call('SET', KEYS[1], ARGV[3] .. struct.pack('>I8I8', now, 0) .. ARGV[4])
end",
    ))
});

/// Keys: the record and the four indexes, as for [`WRITE`]. Arguments: the id and the expected stamp.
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
redis.call('ZREM', KEYS[2], ARGV[1], '\\255' .. old:sub(13, 13) .. ARGV[1])
for index = 3, 5 do redis.call('ZREM', KEYS[index], ARGV[1]) end",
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

/// Keys: any one, which takes a cluster's client to the right node. Returns that node's time.
pub(super) static NOW: LazyLock<Script> =
    LazyLock::new(|| Script::new("local time = redis.call('TIME') return time[1] * 1e6 + time[2]"));

/// Keys: `due`. Arguments: the earliest due time, a limit, and the latest due time unless that is now.
/// Returns the latest due time, and the first ids with theirs. Those that are due at just the earliest
/// time do not count towards the limit, since the caller may have seen them.
pub(super) static DUE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local time = redis.call('TIME')
local latest = ARGV[3] or string.format('%d', time[1] * 1e6 + time[2])
local limit = string.format('%d', ARGV[2] + redis.call('ZCOUNT', KEYS[1], ARGV[1], ARGV[1]))
return {latest, redis.call('ZRANGEBYSCORE', KEYS[1], ARGV[1], latest, 'WITHSCORES', 'LIMIT', 0, limit)}",
    )
});

/// Keys: `expiring`. Arguments: a limit. Returns the first ids whose time has come.
pub(super) static EXPIRED: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
return redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, ARGV[1])",
    )
});

/// Keys: `unsettled`, `settled`, `expiring`, and records. Arguments: the records' ids.
/// Takes the records that are gone out of all three, and those without an expiry out of `expiring`.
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

/// Keys: `unsettled`. Arguments: what the keys of records and of due times start with, the member to
/// go on after, a limit, and 1 to look even if there are as many members of groups as ids.
/// Returns the member to go on after, or nothing, and the ids whose indexes seem out of step.
///
/// It reads keys that it is not given, so that sound ids never cross the network. One that it cannot
/// see only makes a suspect.
pub(super) static AUDIT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        r"local grouped = redis.call('ZLEXCOUNT', KEYS[1], '[\255', '+')
if ARGV[5] == '0' and redis.call('ZCARD', KEYS[1]) == 2 * grouped then return {'', {}} end
local function has(index, member) return type(redis.pcall('ZSCORE', index, member)) == 'string' end
local members = redis.call('ZRANGEBYLEX', KEYS[1], '(' .. ARGV[3], '+', 'LIMIT', 0, ARGV[4])
local suspects = {}
for _, member in ipairs(members) do
  local id = member:byte() == 255 and member:sub(3) or member
  local flag = redis.pcall('GETRANGE', ARGV[1] .. id, 12, 12)
  local is_sound = type(flag) == 'string' and #flag == 1
  if member == id then
    local due = ARGV[2] .. id:match('^[^\31]*')
    is_sound = is_sound and has(KEYS[1], '\255' .. flag .. id) and has(due, id)
  else
    is_sound = is_sound and flag == member:sub(2, 2) and has(KEYS[1], id)
  end
  if not is_sound then suspects[#suspects + 1] = id end
end
return {members[tonumber(ARGV[4])] or '', suspects}",
    )
});

/// Keys: `unsettled`, and then each id's record and `due`. Arguments: the ids.
/// Makes those indexes say what the records say. A record with the flag 1 joins group 0, and one
/// without a due time has been due since it was written. A value that is no record is left alone.
pub(super) static REINDEX: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        r"for n, id in ipairs(ARGV) do
  local record, due = KEYS[2 * n], KEYS[2 * n + 1]
  local head = redis.pcall('GETRANGE', record, 0, 20)
  if head == '' or type(head) == 'string' and #head == 21 and head:sub(1, 4) == 'idm1' then
    local flag, members = head:sub(13, 13), {id}
    for group = 0, 7 do members[group + 2] = '\255' .. group .. id end
    redis.call('ZREM', KEYS[1], unpack(members))
    if flag == '' or flag:byte() <= 1 then redis.call('ZREM', due, id) end
    if flag == '\1' then
      flag = '0'
      redis.call('SETRANGE', record, 12, flag)
    end
    if flag ~= '' and flag ~= '\0' then
      redis.call('ZADD', KEYS[1], '0', id, '0', '\255' .. flag .. id)
      redis.call('ZADD', due, 'NX', string.format('%d', (struct.unpack('>I8', head, 14))), id)
    end
  end
end",
    )
});

const _: () = assert!(Group::COUNT == 8, "REINDEX spells the groups out");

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
