"""The Lua scripts that a Redis table runs on its server."""

from __future__ import annotations

from importlib import resources


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(f"redis_{name}.lua").read_text()


_CHECK = _source("check")


def _checked(body: str) -> str:
    """Make a script that runs only on an intact table, and also returns its last change."""
    return f"""{_CHECK}
local function body()
{body}
end
local result = body()
return {{result, redis.call("HMGET", meta, "revision", "lane")}}"""


OPEN = _source("open")
CHECK = _checked("return 0")
WRITE = _checked(_source("write"))
REMOVE = _checked("""
local count = redis.call("HDEL", rows, unpack(ARGV, 2))
if redis.call("EXISTS", rows) == 0 then redis.call("HDEL", meta, "filled") end
if count > 0 then mark_change() end
return count""")
CLAIM = _checked("""
redis.call("HSETNX", meta, ARGV[2], ARGV[3])
return redis.call("HGET", meta, ARGV[2])""")
COUNT = _checked('return redis.call("HLEN", rows)')
DESCRIBE = _checked('return redis.call("HMGET", meta, "kind", "steps", "scalars", "slots")')
REVISION_OF_LANE = _checked('return redis.call("HGET", meta, "lane:" .. ARGV[2])')
