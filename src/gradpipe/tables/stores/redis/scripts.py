"""The Lua scripts that a Redis table runs on its server."""

from __future__ import annotations

from importlib import resources


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.lua").read_text()


_CHECK = _source("check")


def _checked(body: str) -> str:
    """Make a script that runs only on an intact table, and also returns its last change."""
    return f"""{_CHECK}
local function body()
{body}
end
local result = body()
return {{result, redis.call("HMGET", meta, "revision", "lane")}}"""


def _changing(body: str) -> str:
    """Make a checked script that is safe to send again, and that marks the change it makes.

    ``body`` returns 0 if it has changed nothing. ARGV[2] numbers the writer's calls, and KEYS[3]
    holds its last one with the result, for a retry after a lost reply.
    """
    return _checked(f"""
local last_call, last_result = unpack(redis.call("HMGET", KEYS[3], "call", "result"))
if tonumber(last_call or 0) >= tonumber(ARGV[2]) then return tonumber(last_result) end
local function change()
{body}
end
local result = change()
redis.call("HSET", KEYS[3], "call", ARGV[2], "result", result)
redis.call("EXPIRE", KEYS[3], 86400)
if result > 0 then
  local revision = redis.call("HINCRBY", meta, "revision", 1)
  redis.call("HSET", meta, "lane", own_lane, "lane:" .. own_lane, revision)
end
return result""")


OPEN = _source("open")
CHECK = _checked("return 0")
WRITE = _changing(_source("write"))
REMOVE = _changing("""
local count = redis.call("HDEL", rows, unpack(ARGV, 3))
if redis.call("EXISTS", rows) == 0 then redis.call("HDEL", meta, "filled") end
return count""")
CLAIM = _checked("""
redis.call("HSETNX", meta, ARGV[2], ARGV[3])
return redis.call("HGET", meta, ARGV[2])""")
COUNT = _checked('return redis.call("HLEN", rows)')
DESCRIBE = _checked('return redis.call("HMGET", meta, "kind", "steps", "scalars", "slots")')
REVISION_OF_LANE = _checked('return redis.call("HGET", meta, "lane:" .. ARGV[2])')
