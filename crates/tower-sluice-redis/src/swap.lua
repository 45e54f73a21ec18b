-- Replaces a warm-up's record if it has the expected id, which is empty for no record.
local expected, id, record = ARGV[1], ARGV[2], ARGV[3]
local stored = redis.call('HMGET', KEYS[1], 'id', 'recent')
local recent = stored[2] or ' '

-- A client that lost the answer may send the same swap again. It must not look like a lost race.
if string.find(recent, ' ' .. id .. ' ', 1, true) then
  return 1
end
if (stored[1] or '') ~= expected then
  return 0
end
redis.call('HSET', KEYS[1], 'id', id, 'record', record, 'recent', string.sub(recent .. id .. ' ', -1024))
return 1
