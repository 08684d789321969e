-- Fails unless the server still has the whole table. Every other script begins with this one.
-- KEYS: the rows and the metadata. ARGV: the table's birth, a token drawn when it was created.
-- Redis evicts whole keys, and an empty hash is no key, so "filled" says that rows should exist.
local rows, meta = KEYS[1], KEYS[2]
local birth, filled = unpack(redis.call("HMGET", meta, "birth", "filled"))
if birth ~= ARGV[1] or (filled and redis.call("EXISTS", rows) == 0) then
  return redis.error_reply("TABLELOST the table is gone")
end
