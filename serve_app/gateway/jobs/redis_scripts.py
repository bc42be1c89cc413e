"""The writes of the Redis store, which Redis runs atomically."""

from serve_app.gateway.jobs.store import FORMAT_VERSION

FORMAT_KEY = "forebay:jobs:format"
DEPLOYMENTS_KEY = "forebay:deployments"

# ADD and SWAP take the same first arguments, and their steps last. An empty record deletes the job.
_SHARED = """
local prefix, id, owner, record, version, size, queued_at, expires_at, labels = unpack(ARGV, 1, 9)
local job, steps = prefix .. 'job:' .. id, prefix .. 'steps:' .. id

local function account(hash, more)
  if more ~= 0 and redis.call('HINCRBY', prefix .. hash, owner, more) <= 0 then
    redis.call('HDEL', prefix .. hash, owner)
  end
end

local function save(first_step)
  redis.call('HSET', job, 'record', record, 'version', version, 'size_bytes', size, 'labels', labels)
  for from = first_step, #ARGV, 1000 do
    redis.call('RPUSH', steps, unpack(ARGV, from, math.min(from + 999, #ARGV)))
  end
  redis.call('ZADD', prefix .. 'expiry', expires_at, id)
end

local function index()
  for label in string.gmatch(labels, '%S+') do
    redis.call('ZADD', prefix .. 'label:' .. label, queued_at, id)
    redis.call('ZADD', prefix .. 'labels', 0, label)
  end
end
"""
ADD = f"""{_SHARED}
local input, max_jobs, max_bytes = unpack(ARGV, 10, 12)
if (redis.call('HGET', prefix .. 'counts', owner) or 0) + 1 > tonumber(max_jobs)
  or (redis.call('HGET', prefix .. 'usage', owner) or 0) + size > tonumber(max_bytes) then
  return 0
end
redis.call('HSET', job, 'input', input)
-- Format 1 is a part of format 2, so the first new item is all the migration there is.
if tonumber(redis.call('GET', '{FORMAT_KEY}') or 0) < {FORMAT_VERSION} then
  redis.call('SET', '{FORMAT_KEY}', {FORMAT_VERSION})
end
save(13)
index()
account('usage', tonumber(size))
account('counts', 1)
return 1
"""
SWAP = f"""{_SHARED}
local old_version, step_count = unpack(ARGV, 10, 11)
local old = redis.call('HMGET', job, 'version', 'size_bytes', 'labels')
if old[1] ~= old_version then return 0 end
if record == '' then
  redis.call('UNLINK', job)
  redis.call('ZREM', prefix .. 'expiry', id)
  account('counts', -1)
else
  save(12)
end
if step_count == '0' then redis.call('UNLINK', steps) end
if old[3] ~= labels then
  for label in string.gmatch(old[3], '%S+') do
    local listed = prefix .. 'label:' .. label
    redis.call('ZREM', listed, id)
    if redis.call('EXISTS', listed) == 0 then redis.call('ZREM', prefix .. 'labels', label) end
  end
  index()
end
account('usage', size - old[2])
return 1
"""
# A full Redis lets a script go on if its first write is a deletion.
SWAP_DEPLOYMENTS = f"""
if (redis.call('GET', '{DEPLOYMENTS_KEY}') or '') ~= ARGV[1] then return 0 end
redis.call('DEL', '{DEPLOYMENTS_KEY}')
redis.call('SET', '{DEPLOYMENTS_KEY}', ARGV[2])
return 1
"""
