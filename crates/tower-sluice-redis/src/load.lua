-- Returns the time in seconds and microseconds, and the warm-up's record or nil.
--
-- A caller with an operator's command passes its token, and gets the record to itself for a moment,
-- unless another has that already.
local token, hold = ARGV[1], tonumber(ARGV[2])
local time = redis.call('TIME')
local stored = redis.call('HMGET', KEYS[1], 'record', 'held_until')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local left = (tonumber(stored[2]) or 0) - now
-- A hold that is longer than any should be is from before the clock stepped back.
if token and stored[1] and (left <= 0 or left > hold) then
  redis.call('HSET', KEYS[1], 'held_by', token, 'held_until', string.format('%.0f', now + hold))
end
return { time[1], time[2], stored[1] }
