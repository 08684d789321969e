"""A table split by id over ``torch.distributed`` ranks."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy import ndarray
from torch import Tensor

from .. import _checks
from ..ids.keys import KINDS, hashes, pack_keys
from ..io import checkpoint
from ..kernels.threads import Pool
from ..stores import snapshot
from ..stores.index import owners
from ..stores.local import LocalStore
from ..stores.options import Options
from ..table import Table
from .anchor import several_ranks
from .backend import on_host
from .layers import draw_seed
from .workers import TorchWorkers


def _share(rows: int, rank: int, size: int) -> int:
    return rows // size + (rank < rows % size)


class ShardedStore(LocalStore):
    """This rank's rows. Reading sends each id to its owner, and brings its row back."""

    copied = False
    sharded = True

    def __init__(self, options: Options, seed: int | None, workers: TorchWorkers) -> None:
        self.workers, self.whole_options = workers, options
        self.shard = [workers.rank, workers.size]
        if options.max_rows is not None:
            _checks.integer("max_rows, which the ranks divide,", options.max_rows, workers.size)
            options = dataclasses.replace(options, max_rows=_share(options.max_rows, *self.shard))
        super().__init__(options, seed)
        self.seed = int(workers.agree(np.array([self.settle_seed(draw_seed)]))[0, 0])

    def _send_keys(self, keys: ndarray) -> tuple[list[ndarray], ndarray, list[int]]:
        """The positions sent to each rank, the keys that arrived, and how many from each."""
        owner = owners(hashes(keys), self.workers.size)
        positions = [np.flatnonzero(owner == rank) for rank in range(self.workers.size)]
        code = KINDS.index("string" if keys.dtype == object else self.ids.kind or "int64")
        messages = self.workers.exchange(
            [torch.from_numpy(pack_keys(keys[p], code)) for p in positions]
        )
        arrived = self.ids.unpack(on_host(torch.cat(messages)))
        return positions, arrived, [int(message[1]) for message in messages]

    def _ask(self, keys: ndarray, answer: Callable[[ndarray], ndarray]) -> ndarray:
        positions, arrived, counts = self._send_keys(keys)
        replies = torch.from_numpy(answer(arrived)).split(counts)
        replies = self.workers.exchange(replies, [len(p) for p in positions])
        joined = on_host(torch.cat(replies))
        result = np.empty_like(joined)
        result[np.concatenate(positions)] = joined
        return result

    def read(self, keys: ndarray, training: bool, pool: Pool) -> ndarray:
        return self._ask(keys, lambda mine: LocalStore.read(self, mine, training, pool))

    def present(self, keys: ndarray) -> ndarray:
        return self._ask(keys, lambda mine: LocalStore.present(self, mine))

    def weights(self, handles: ndarray, pool: Pool, *, owned: bool = False) -> ndarray:
        read = super().read if owned else self.read
        return read(self.ids.keys(handles), True, pool)

    def to_owners(self, ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        positions, arrived, counts = self._send_keys(self.ids.keys(on_host(ids)))
        parts = self.workers.exchange([rows[torch.from_numpy(p)] for p in positions], counts)
        return torch.from_numpy(self.remember(arrived)), torch.cat(parts)

    def fingerprint(self) -> int:
        return self.clock

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A ShardedTable cannot be pickled. Use its save(), or a state_dict().")

    def _together(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result, as JSON data. If the action fails on any rank, all raise."""
        failure = None
        try:
            outcome = {"result": action()}
        except Exception as error:
            failure, outcome = error, {"error": f"on rank {self.workers.rank}: {error}"}
        text = torch.from_numpy(snapshot.encode_json(outcome).copy())
        (joined,) = self.workers.gather([torch.cat([text, torch.tensor([10], dtype=torch.uint8)])])
        outcomes = [json.loads(line) for line in on_host(joined).tobytes().splitlines()]
        if failure is not None:
            raise failure
        if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
            raise OSError(f"it failed {errors[0]}")
        return [outcome["result"] for outcome in outcomes]

    def save(self, path: str | os.PathLike[str], incremental: bool) -> None:
        rank, attempts = self.workers.rank, []

        def begin() -> str:
            attempts.append(checkpoint.Save(path))
            return attempts[0].id

        try:
            save_id = self._together(begin)[0]
            attempt = attempts[0]
            attempt.id = save_id
            parts = self._together(lambda: attempt.write_part(self, rank, incremental))
            self._together(lambda: None if rank else attempt.commit(self.whole_options, parts))
        except OSError as error:
            if attempts and rank == 0:
                attempts[0].tidy()
            raise checkpoint.failure(path, error) from error
        attempt.finish(self)


class ShardedTable(Table):
    """A `Table` whose rows are split by id over the ranks of ``torch.distributed``.

    It takes `Table`'s arguments, and divides ``max_rows`` among the shards. Every rank creates it,
    and makes each lookup, `save` and `restore`, in the same order, with no ids if need be.
    `upsert`, `remove` and `restrict` take the same arguments on every rank. ``len``, ``in``,
    `keys`, `state` and `stats` describe this rank's shard. On one process it is a plain `Table`.
    """

    def _make_store(self, options: Options, seed: int | None) -> LocalStore:
        if several_ranks():
            return ShardedStore(options, seed, TorchWorkers())
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            raise RuntimeError(
                "ShardedTable was created before torch.distributed was started, so it would not be "
                "sharded. Call torch.distributed.init_process_group() first."
            )
        return LocalStore(options, seed)

    def restrict(self, n: int) -> int:
        _checks.integer("restrict's n", n, 0)
        return super().restrict(_share(n, *self._store.shard or (0, 1)))

    def save(self, path: str | os.PathLike[str], incremental: bool = False) -> None:
        """Each rank writes its part to a folder that all share. Any number of ranks loads it."""
        if isinstance(self._store, ShardedStore):
            with self._store.lock:
                self._store.save(path, incremental)
        else:
            super().save(path, incremental)
