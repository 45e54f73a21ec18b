-- Returns the time in seconds and microseconds, and the warm-up's record or nil.
local time = redis.call('TIME')
return { time[1], time[2], redis.call('HGET', KEYS[1], 'record') }
