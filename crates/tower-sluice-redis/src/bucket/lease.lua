-- Leases the next span of a bucket's timeline, as far as the caller's waiters will be there for it.
-- Returns the verdict, the stored revision and rates, the span's delay from now, which is negative
-- in a burst, and its length, which may be 0. Times are in microseconds.
--
-- Release 0.1.0 runs its own script on the same keys, so the fields that it knows keep their meaning.
local revision, rates, mode = ARGV[1], ARGV[2], ARGV[3]
local slot, burst, correction, pause = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
-- One request; what the caller would like; and what its waiters need.
local least, wanted, needed = tonumber(ARGV[8]), tonumber(ARGV[9]), tonumber(ARGV[10])
-- How much longer the first and the last of them will wait.
local first_leaves, last_leaves = tonumber(ARGV[11]), tonumber(ARGV[12])

-- Beyond this backlog leases shrink, so that many nodes take short turns and not long ones.
local SHORT_BACKLOG = 500000
-- Beyond this one, others are waiting, and nothing is leased for requests that have yet to come.
local NO_BACKLOG = 30000
-- An unused key, and so its revision, is kept this long.
local IDLE_MILLISECONDS = 3600000

local stored = redis.call('HMGET', KEYS[1], 'revision', 'rates', 'free_at', 'paused_until', 'seen_at')
-- Revisions are padded to one width, so they compare as text, without a float's rounding.
if mode == 'agreed' and stored[1] and stored[1] > revision then
  return { 'newer', stored[1], stored[2], 0, 0 }
elseif mode == 'agreed' and stored[1] == revision and stored[2] ~= rates then
  return { 'conflict', stored[1], stored[2], 0, 0 }
end

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
-- If the clock has stepped back, the timeline steps back with it.
local step = math.max((tonumber(stored[5]) or 0) - now, 0)
local paused_until = (tonumber(stored[4]) or 0) - step
if pause > 0 then
  paused_until = math.max(paused_until, now + pause)
end
local earliest = math.max(now - burst, paused_until)
local free_at = math.max((tonumber(stored[3]) or 0) - step, now - burst)
if mode == 'changed' or (mode == 'agreed' and stored[2] ~= rates) then
  -- Processes drop what they leased at the old rates, so at most one slot is still running.
  free_at = math.min(free_at, now + slot)
end
local start = math.max(free_at + correction, earliest)

local backlog, length = start - now, wanted
if backlog > SHORT_BACKLOG then
  length = math.max(least, wanted * SHORT_BACKLOG / backlog)
elseif backlog < 0 then
  length = math.max(wanted, math.min(needed, least - backlog))
end
if backlog > last_leaves and backlog > 0 then
  length = 0
elseif backlog > first_leaves and backlog > 0 then
  -- The waiters are taken to leave evenly, from the first to the last.
  local staying = (last_leaves - backlog) / (last_leaves - first_leaves)
  length = math.min(length, least + (needed - least) * staying)
elseif backlog > NO_BACKLOG then
  length = math.min(length, needed)
end
-- Whole requests, so that none runs into debt.
length = least > 0 and math.ceil(math.floor(length / least + 1e-6) * least) or 0

local function whole(number)
  return string.format('%.0f', number)
end
if mode == 'agreed' then
  redis.call('HSET', KEYS[1], 'revision', revision, 'rates', rates)
end
redis.call('HSET', KEYS[1], 'free_at', whole(start + length), 'paused_until', whole(math.max(paused_until, 0)),
  'seen_at', whole(now))
redis.call('PEXPIRE', KEYS[1], whole((backlog + length + burst) / 1000 + IDLE_MILLISECONDS))
return { 'leased', revision, rates, backlog, length }
