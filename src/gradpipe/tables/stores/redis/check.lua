-- Fails unless the server still has the whole table, with every change that the client has seen.
-- Every script on an open table begins with this one.
-- KEYS: the rows and the metadata.
-- ARGV[1] has four words: the table's birth, a token drawn when it was created; the revision and
-- the lane of the last change that the client has seen (see redis_marks.py); and its own lane.
local rows, meta = KEYS[1], KEYS[2]
local known_birth, known_revision, known_lane, own_lane =
  string.match(ARGV[1], "(%S+) (%S+) (%S+) (%S+)")
local birth, filled, reached =
  unpack(redis.call("HMGET", meta, "birth", "filled", "lane:" .. known_lane))

-- Redis evicts whole keys, and an empty hash is no key, so "filled" says that rows should exist.
if birth ~= known_birth or (filled and redis.call("EXISTS", rows) == 0) then
  return redis.error_reply("TABLELOST the table is gone")
end
if tonumber(reached or 0) < tonumber(known_revision) then
  return redis.error_reply("TABLEOLDER the table has lost changes")
end
