-- Replaces a warm-up's record if it has the expected id, which is empty for no record.
local expected, id, record, token, hold = ARGV[1], ARGV[2], ARGV[3], ARGV[4], tonumber(ARGV[5])
local stored = redis.call('HMGET', KEYS[1], 'id', 'recent', 'held_by', 'held_until')
local recent = stored[2] or ' '

-- A client that lost the answer may send the same swap again. It must not look like a lost race.
if string.find(recent, ' ' .. id .. ' ', 1, true) then
  return 1
end
if (stored[1] or '') ~= expected then
  return 0
end
if stored[3] then
  local time = redis.call('TIME')
  local left = stored[4] - (time[1] * 1000 + math.floor(time[2] / 1000))
  if stored[3] ~= token and left > 0 and left <= hold then
    return 0
  end
  redis.call('HDEL', KEYS[1], 'held_by', 'held_until')
end
redis.call('HSET', KEYS[1], 'id', id, 'record', record, 'recent', string.sub(recent .. id .. ' ', -1024))
return 1
