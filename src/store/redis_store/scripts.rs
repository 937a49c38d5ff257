//! The Lua scripts. Times in their replies are microseconds since the Unix epoch.

use std::sync::LazyLock;

pub(super) struct Script {
    pub(super) source: &'static str,
    pub(super) hash: String,
}

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().to_owned() }
    }
}

/// Keys: the record. Returns the time and the value.
pub(super) static READ: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local time = redis.call('TIME')
return {time[1] * 1e6 + time[2], redis.call('GET', KEYS[1])}",
    )
});

/// Keys: the record and `unsettled`; for a settled record `settled`; for one that expires `expiring`.
/// Arguments: the id, the expected stamp or nothing, the head, the record, the milliseconds to live.
/// Returns nil, or on a mismatch the time and the value.
///
/// A full server refuses a script only at its first write, and never at a `ZREM`. So it refuses a
/// new record before anything has changed, and still lets a claim be renewed and settled.
pub(super) static WRITE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local old, time = redis.call('GET', KEYS[1]), redis.call('TIME')
local now = time[1] * 1e6 + time[2]
if old then
  if #old < 29 or old:sub(1, 12) ~= ARGV[2] then return {now, old} end
  redis.call('ZREM', KEYS[2], ARGV[1])
elseif ARGV[2] ~= '' then
  return {now, false}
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
    )
});

/// Keys: the record and the three indexes. Arguments: the id and the expected stamp.
/// Returns as [`WRITE`] does.
pub(super) static REMOVE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local old = redis.call('GET', KEYS[1])
if not old or #old < 29 or old:sub(1, 12) ~= ARGV[2] then
  local time = redis.call('TIME')
  return {time[1] * 1e6 + time[2], old}
end
redis.call('DEL', KEYS[1])
for index = 2, 4 do redis.call('ZREM', KEYS[index], ARGV[1]) end",
    )
});

/// Keys: the indexes to list. Arguments: what records' keys start with, two exclusive bounds, a limit.
/// Returns the time, and the first ids of each index with their values: nil for a record that is
/// gone, and empty for a key of the wrong type.
pub(super) static LIST: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local found = {}
for _, index in ipairs(KEYS) do
  local ids = redis.call('ZRANGEBYLEX', index, '(' .. ARGV[2], '(' .. ARGV[3], 'LIMIT', 0, ARGV[4])
  for _, id in ipairs(ids) do
    local value = redis.pcall('GET', ARGV[1] .. id)
    if type(value) == 'table' then
      if not value.err:find('WRONGTYPE') then return value end
      value = ''
    elseif not value then
      redis.call('ZREM', index, id)
    end
    found[#found + 1] = {id, value}
  end
end
local time = redis.call('TIME')
return {time[1] * 1e6 + time[2], found}",
    )
});

/// Keys: `expiring` and `settled`. Arguments: what records' keys start with, and a limit.
/// Returns how many ids left `expiring`, and how many of those had expired. The others have been
/// written again, without an expiry. An id whose key has yet to expire stays for the next time.
pub(super) static PURGE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local ids = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, ARGV[2])
local done, expired = 0, 0
for _, id in ipairs(ids) do
  local life = redis.call('PTTL', ARGV[1] .. id)
  if life < 0 then done = done + redis.call('ZREM', KEYS[1], id) end
  if life == -2 then
    redis.call('ZREM', KEYS[2], id)
    expired = expired + 1
  end
end
return {done, expired}",
    )
});
