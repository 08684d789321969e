"""Talking to a Redis or Valkey server: its URL, retries and errors."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Callable
from typing import TypeVar

from gradpipe.common import checks, urls
from gradpipe.common.signals import patiently

T = TypeVar("T")

PASSWORD = "GRADPIPE_REDIS_PASSWORD"
_TRIES = 3
_FAILOVER = re.compile(r"read only replica|Link with MASTER is down")  # Also inside a script.
_SECRETS = re.compile(r"(?<=[?&])(ssl_)?password=[^&]*(&|$)")
_whole_urls: dict[str, str] = {}  # Those that this process has used, by `without_password`.


def without_password(url: str) -> str:
    url = re.sub(r"^(\w+://[^:/?]*):[^/?]*@", r"\1@", url).replace("://@", "://", 1)
    return _SECRETS.sub("", url).rstrip("?&")


def with_password(url: str) -> str:
    """Undo `without_password`, if this process has used the whole URL."""
    return _whole_urls.get(url, url)


class Server:
    """A connection for one table, whose ``name`` is for messages."""

    def __init__(self, url: str, name: str, timeout: float) -> None:
        self._name = name
        self._timeout = timeout
        if re.match(r"\w+://[^/?#@]*:[^@]*[/?#][^@]*@", _SECRETS.sub("", url)):
            raise ValueError(
                "The password in the URL has a '/', '?' or '#', which ends a URL's host. Encode it "
                f"with urllib.parse.quote(password, safe=''), or set {PASSWORD} instead."
            )
        self.address = urls.shown(_SECRETS.sub("", url))
        redis = checks.optional_import("redis", "redis", "RedisTable")
        self._errors = redis.exceptions
        self.client = redis.Redis.from_url(  # What the URL says overrides these.
            url,
            password=os.environ.get(PASSWORD),
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0),
        )
        self.call(self.client.ping)
        if url != without_password(url):
            _whole_urls[without_password(url)] = url

    def _may_pass(self, error: Exception) -> bool:
        """Say whether the server is away, is loading its data, or is in a failover."""
        errors = self._errors
        if isinstance(error, errors.ConnectionError | errors.TimeoutError):
            return not isinstance(error, errors.AuthenticationError)
        return bool(_FAILOVER.search(str(error)))

    def retried(self, request: Callable[[], T]) -> T:
        """Make a request that is safe to repeat, until ``timeout`` has passed since it failed."""
        errors = self._errors
        end = None
        for tries in itertools.count(1):
            try:
                return request()
            except errors.RedisError as error:
                end = end or time.monotonic() + self._timeout
                if not self._may_pass(error) or (tries >= _TRIES and time.monotonic() > end):
                    raise
                # An old primary keeps its connections, while its address leads to the new one.
                self.client.connection_pool.disconnect(inuse_connections=False)
            time.sleep(min(0.01 * 2 ** min(tries, 5), self._timeout / 4))
        raise AssertionError

    def call(self, request: Callable[[], T]) -> T:
        return self.run(lambda: self.retried(request))

    def run(self, requests: Callable[[], T]) -> T:
        """Call a function that makes `retried` requests."""
        errors = self._errors
        name = f"RedisTable {self._name!r}"
        try:
            return patiently(requests)
        except errors.AuthenticationError as error:
            raise ConnectionError(
                f"{name} cannot log in to {self.address}: {error} A password is never saved: "
                f"put it in the URL, or in the environment as {PASSWORD}."
            ) from error
        except (errors.ConnectionError, errors.TimeoutError) as error:
            raise ConnectionError(
                f"{name} cannot reach {self.address} (timeout={self._timeout:g}): {error} Check "
                "the server and the URL. An update under way was applied to each row once or not "
                "at all."
            ) from error
        except errors.RedisError as error:
            if "TABLELOST" in str(error):
                raise RuntimeError(
                    f"{name} is gone from {self.address}, in whole or in part: the server was "
                    "emptied, restarted without persistence, or evicted it. Restore its data, and "
                    "set maxmemory-policy to noeviction. To start afresh, delete the keys "
                    f"gradpipe:{{{self._name}}}:* and create the table again in every worker."
                ) from error
            if "TABLEOLDER" in str(error):
                raise RuntimeError(
                    f"{name} has lost changes that this worker has seen: {self.address} restarted "
                    "from older data, or a replica that lagged took over. Restore its newer data, "
                    "and set appendonly to yes and appendfsync to always. To go on from the older "
                    "rows, create the RedisTable again in every worker."
                ) from error
            if _FAILOVER.search(str(error)):
                raise ConnectionError(
                    f"{name} cannot write to {self.address}, which is a replica (timeout="
                    f"{self._timeout:g}). Use the primary's address, and a timeout that outlasts a "
                    "failover. An update under way was applied to each row once or not at all."
                ) from error
            if isinstance(
                error, errors.AskError | errors.ClusterError | errors.ClusterCrossSlotError
            ):
                raise RuntimeError(
                    f"{name} needs one server, but {self.address} is a node of a cluster, which "
                    f"answered: {error} Use a server with cluster mode off."
                ) from error
            raise RuntimeError(
                f"{name}: {self.address} refused a call: {error} "
                "Check its memory limit and permissions."
            ) from error
