-- Writes one batch of a table's records atomically. Returns 0 if that changed nothing, or else 1.
-- ARGV: what redis_check.lua needs; the call number; "delta", "overwrite" or "upsert"; scalars as
--       JSON if this starts an update; a byte for each float, 1 if it is additive; a byte for each
--       id, 1 if it had a row; the new records; those that they were computed from; then the ids.
local mode, scalars, mask, existed, new, old = unpack(ARGV, 3, 8)

if scalars ~= "" then
  redis.call("HINCRBY", meta, "steps", 1)
  if scalars ~= "{}" then
    redis.call("HSET", meta, "scalars", scalars)
  end
end

-- The stored record plus this worker's change, in stretches that fit Lua's stack.
local function merged(stored, after, before)
  local parts = {}
  for first = 0, #mask - 1, 512 do
    local count = math.min(512, #mask - first)
    local format, at = "<" .. string.rep("f", count), 4 * first + 1
    local result = { struct.unpack(format, after, at) }
    local held = { struct.unpack(format, stored, at) }
    local base = { struct.unpack(format, before, at) }
    for j = 1, count do
      if string.byte(mask, first + j) == 1 then
        result[j] = held[j] + (result[j] - base[j])
      end
    end
    parts[#parts + 1] = struct.pack(format, unpack(result, 1, count))
  end
  return table.concat(parts)
end

local count = #ARGV - 8
local size = #new / math.max(count, 1)
local changed = scalars ~= ""
for i = 1, count do
  local id, from, to = ARGV[8 + i], (i - 1) * size + 1, i * size
  local stored, record = redis.call("HGET", rows, id), string.sub(new, from, to)
  if stored then
    if mode == "delta" then
      local before = string.sub(old, from, to)
      local held = string.sub(stored, 1, size) .. string.sub(before, #stored + 1)
      if held ~= before then -- Another worker got there first.
        record = merged(held, record, before)
      end
    end
    record = record .. string.sub(stored, size + 1)
    redis.call("HSET", rows, id, record)
    changed = changed or record ~= stored
  elseif string.byte(existed, i) ~= 1 then -- A row that was removed meanwhile stays removed.
    redis.call("HSET", rows, id, record)
    changed = true
  end
end
if not filled and redis.call("EXISTS", rows) == 1 then
  redis.call("HSET", meta, "filled", 1)
end
return changed and 1 or 0
