-- Leases the next span of a bucket's timeline. Times are in microseconds.
-- Returns the verdict, the stored revision and rates, and the span's delay from now and length.
local revision, rates = ARGV[1], ARGV[2]
local slot, least, wanted = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local correction, pause = tonumber(ARGV[6]), tonumber(ARGV[7])

-- Beyond this backlog leases shrink, so that many nodes take short turns and not long ones.
local SHORT_BACKLOG = 500000
-- An unused key, and so its revision, is kept this long.
local IDLE_MILLISECONDS = 3600000

local stored = redis.call('HMGET', KEYS[1], 'revision', 'rates', 'free_at', 'paused_until')
-- Revisions are padded to one width, so they compare as text, without a float's rounding.
if stored[1] and stored[1] > revision then
  return { 'newer', stored[1], stored[2], 0, 0 }
elseif stored[1] == revision and stored[2] ~= rates then
  return { 'conflict', stored[1], stored[2], 0, 0 }
end

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local free_at = math.max(tonumber(stored[3]) or 0, now)
if stored[2] ~= rates then
  -- Processes drop what they leased at the old rates, so at most one slot is still running.
  free_at = math.min(free_at, now + slot)
end
local paused_until = math.max(tonumber(stored[4]) or 0, now + pause)
local start = math.max(free_at + correction, paused_until)
local length = wanted
if start - now > SHORT_BACKLOG then
  length = math.max(least, math.floor(wanted * SHORT_BACKLOG / (start - now)))
end

local function whole(number)
  return string.format('%.0f', number)
end
redis.call('HSET', KEYS[1], 'revision', revision, 'rates', rates,
  'free_at', whole(start + length), 'paused_until', whole(paused_until))
redis.call('PEXPIRE', KEYS[1], whole((start + length - now) / 1000 + IDLE_MILLISECONDS))
return { 'leased', revision, rates, start - now, length }
