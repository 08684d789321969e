-- Creates a table unless it is there, and returns its birth, format, dim and seed.
-- KEYS: the rows and the metadata. ARGV: those four, for a new table.
local rows, meta = KEYS[1], KEYS[2]
if redis.call("EXISTS", rows) == 1 then
  if redis.call("EXISTS", meta) == 0 then
    return redis.error_reply("TABLELOST the table's metadata is gone")
  end
  redis.call("HSETNX", meta, "filled", 1)
end
local names = { "birth", "format", "dim", "seed" }
for i, name in ipairs(names) do
  redis.call("HSETNX", meta, name, ARGV[i])
end
return redis.call("HMGET", meta, unpack(names))
