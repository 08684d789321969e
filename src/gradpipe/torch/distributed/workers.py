"""Collectives over ``torch.distributed``."""

from __future__ import annotations

import datetime
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy import ndarray
from torch import Tensor, nn

from gradpipe.common import saved as _saved
from gradpipe.common.signals import PATIENCE, deliver
from gradpipe.engine.snapshots import snapshot
from gradpipe.pipeline.backend import Parameter, Workers
from gradpipe.pipeline.entries import wide
from gradpipe.pipeline.reduction import COMPRESSED, buckets
from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.stores.sharded import ShardedStore
from gradpipe.torch.older import last_transfers, store_of_group
from gradpipe.torch.training.backend import dtype_name, on_host
from gradpipe.torch.weights.anchor import TableParameter

_BLOCK_BYTES = 16 << 20


def _as_bytes(tensor: Tensor, device: torch.device) -> Tensor:
    return (
        torch.empty(0, dtype=torch.uint8, device=device)
        if not tensor.numel()
        else (tensor.to(device).contiguous().view(-1).view(torch.uint8))
    )


def _from_bytes(data: Tensor, like: Tensor) -> Tensor:
    if not len(data):
        return like.new_empty((0, *like.shape[1:]))
    return data.view(like.dtype).view(-1, *like.shape[1:]).to(like.device)


def _device_types(group: dist.ProcessGroup | None) -> list[str]:
    """Those that the group has a backend for. With none named, it has only the accelerator's."""
    return [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]


class TorchWorkers(Workers):
    """``device`` is where data from the host travels."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.size, self.rank = dist.get_world_size(group), dist.get_rank(group)
        self.members = dist.get_process_group_ranks(
            cast(dist.ProcessGroup, group or dist.group.WORLD)
        )
        self._types = _device_types(group)
        kind = "cpu" if "cpu" in self._types else self._types[0]
        self.device = torch.device(kind)
        if kind != "cpu":
            self.device = torch.device(kind, torch.get_device_module(kind).current_device())
        self.bytes_sent = 0  # The payload handed to the collectives.
        self._buckets: list[Tensor] = []
        self._rounds: Counter[str] = Counter()

    def _wait(self, transfer: dist.Work | None, device: torch.device | None = None) -> None:
        """Python runs no signal's handler while it is in ``wait``, so that is done in slices.

        Only on the CPU: NCCL gives up for good when a wait runs out.
        """
        if transfer is None:
            return
        if (device or self.device).type == "cpu":
            last_transfers.append(transfer)
            while not transfer.is_completed():
                try:
                    transfer.wait(datetime.timedelta(seconds=PATIENCE))
                    return
                except RuntimeError:  # The slice has ended, or the transfer has failed.
                    deliver()
        transfer.wait()

    # Through the group's key-value store, which any thread may use, and no rank has to.

    @property
    def _store(self) -> dist.Store:
        return store_of_group(self.group or dist.group.WORLD)

    def meet(self, seconds: float) -> bool:
        """Whether all ranks call this within that time. They all get the same answer."""
        store, key, end = self._store, "gradpipe/meeting", time.monotonic() + seconds

        def change(function: Callable[[int, set[int]], tuple[int, set[int]]]) -> int:
            """Of the meeting's number and the ranks that wait. Returns the number before."""
            while True:
                before = store.compare_set(key, "", "0").decode()
                number, *waiting = map(int, before.split("#")[0].split())
                after, ranks = function(number, set(waiting))
                text = " ".join(map(str, [after, *ranks])) + f"#{self.rank}"
                if store.compare_set(key, before, text).decode() == text:
                    return number

        def join(number: int, ranks: set[int]) -> tuple[int, set[int]]:
            everyone = len(ranks | {self.rank}) == self.size
            return (number + 1, set()) if everyone else (number, ranks | {self.rank})

        joined = change(join)
        try:
            while (
                int(store.get(key).split(b"#")[0].split()[0]) == joined and time.monotonic() < end
            ):
                time.sleep(0.002)
        finally:
            left = change(lambda number, ranks: (number, ranks - {self.rank}))
        return left != joined

    def greatest(self, name: str, number: int) -> int:
        """The greatest of the numbers that all ranks give under this name."""
        self._rounds[name] += 1
        keys = [f"gradpipe/{name}/{self._rounds[name]}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], str(number))
        return max(int(self._store.get(key)) for key in keys)

    # Collectives

    def stack(self, data: Tensor, length: int) -> Tensor:
        """All ranks' bytes on the host, each padded to ``length``."""
        result = torch.zeros((self.size, length), dtype=torch.uint8, device="cpu")
        result[self.rank, : len(data)] = data
        for block in result.split(_BLOCK_BYTES, 1):
            block.copy_(torch.stack(self._all_gather(block[self.rank])))
        return result

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        tensor = tensor.to(self.device)
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        self._wait(dist.all_gather(parts, tensor, self.group, async_op=True))
        self.bytes_sent += tensor.nbytes
        return parts

    def agree(self, row: ndarray) -> ndarray:
        return on_host(torch.stack(self._all_gather(torch.from_numpy(row))))

    def total(self, statistics: ndarray) -> ndarray:
        return self.agree(np.array(statistics, np.float64)).sum(axis=0)

    def highest(self, statistic: Any) -> Any:
        return self.agree(np.array([statistic], np.float64)).max()

    def sum(
        self, values: list[Tensor], factors: list[Any], compression: str | None
    ) -> list[Tensor]:
        """The results are views of buckets, which the next call overwrites."""
        names = [COMPRESSED.get(compression or "", wide(dtype_name(v.dtype))) for v in values]
        devices = [v.device if v.device.type in self._types else self.device for v in values]
        kinds = [(getattr(torch, n), device) for n, device in zip(names, devices, strict=True)]
        results, transfers = [], []
        for number, members in enumerate(buckets(kinds, [value.nbytes for value in values])):
            sizes = [values[i].numel() for i in members]
            bucket = self._bucket(number, sum(sizes), *kinds[members[0]])
            for i, part in zip(members, bucket.split(sizes), strict=True):
                results.append(part.view(values[i].shape))
                torch.mul(values[i].to(bucket.device), float(factors[i]), out=results[-1])
            transfer = dist.all_reduce(bucket, group=self.group, async_op=True)
            transfers.append((transfer, bucket.device))
            self.bytes_sent += bucket.nbytes
        for pending in transfers:
            self._wait(*pending)
        return [r.to(v if compression else v.device) for r, v in zip(results, values, strict=True)]

    def _bucket(self, number: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        known = self._buckets[number : number + 1]
        if not known or (len(known[0]), known[0].dtype, known[0].device) != (size, dtype, device):
            self._buckets[number : number + 1] = [torch.empty(size, dtype=dtype, device=device)]
        return self._buckets[number]

    def gather(self, tensors: list[Tensor]) -> list[Tensor]:
        parts = [_as_bytes(tensor, self.device) for tensor in tensors]
        sizes = self.agree(np.array([len(part) for part in parts], np.int64))
        longest = int(sizes.sum(axis=1).max())
        padding = torch.zeros(
            longest - int(sizes[self.rank].sum()), dtype=torch.uint8, device=self.device
        )
        received = (
            self._all_gather(torch.cat([*parts, padding])) if longest else [padding] * self.size
        )
        split = [
            data[: row.sum()].split(row.tolist()) for data, row in zip(received, sizes, strict=True)
        ]
        return [
            _from_bytes(torch.cat(pieces), like)
            for like, *pieces in zip(tensors, *split, strict=True)
        ]

    def _all_to_all(self, data: ndarray, sent: list[int], received: list[int]) -> ndarray:
        given = torch.from_numpy(data).to(self.device)
        result = given.new_empty(sum(received))
        self._wait(dist.all_to_all_single(result, given, received, sent, self.group, async_op=True))
        return on_host(result)

    def exchange(self, parts: Sequence[ndarray], sizes: list[int] | None = None) -> list[ndarray]:
        """See `gradpipe.tables.stores.peers.Peers`."""
        sent, ones = [len(part) for part in parts], [1] * self.size
        sizes = sizes or self._all_to_all(np.array(sent), ones, ones).tolist()
        self.bytes_sent += sum(sent) - sent[self.rank]
        return np.split(self._all_to_all(np.concatenate(parts), sent, sizes), np.cumsum(sizes)[:-1])

    def to_owners(
        self, stores: Sequence[Any], ids: Sequence[Tensor], rows: Sequence[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        matrices = [on_host(own.contiguous().view(torch.uint8)) for own in rows]
        arrived = ShardedStore.to_owners(stores, list(map(on_host, ids)), matrices)
        return [
            (torch.from_numpy(handles), _from_bytes(torch.from_numpy(data).reshape(-1), like))
            for (handles, data), like in zip(arrived, rows, strict=True)
        ]

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first rank's tensor, which may be of another length."""
        (joined,) = self.gather([tensor if self.rank == 0 else tensor[:0]])
        return joined

    @torch.no_grad()
    def align(self, model: nn.Module, parameters: Sequence[Parameter]) -> None:
        """Give every rank the first one's weights, buffers and copied tables."""
        counts = self.agree(np.array([len(parameters), sum(p.native.numel() for p in parameters)]))
        if (counts != counts[0]).any():
            raise ValueError(
                f"The ranks' optimizers have different parameters (counts and sizes: "
                f"{counts.tolist()}). Build the same model on every rank."
            )
        tensors = {
            id(t): t
            for t in (*model.parameters(), *model.buffers(), *(p.native for p in parameters))
        }
        for tensor in tensors.values():
            if isinstance(tensor, TableParameter) or hasattr(tensor, "device_mesh"):  # Or FSDP's.
                continue
            data = _as_bytes(tensor.detach(), self.device)
            self._wait(dist.broadcast(data, group=self.group, group_src=0, async_op=True))
            if len(data):
                tensor.copy_(data.view(tensor.dtype).view(tensor.shape))
        stores = [t.store for t in tensors.values() if isinstance(t, TableParameter)]
        for store in (store for store in stores if store.replicated):
            prints = self.agree(np.array([store.fingerprint()]))
            if (prints != prints[0]).any():
                self._copy_table(store)

    def _copy_table(self, store: Store) -> None:
        arrays = snapshot.for_a_copy(store.snapshot(), store.contents)
        shapes = _saved.encode_json({name: array.shape for name, array in arrays.items()})
        for name, shape in _saved.decode_json(
            on_host(self.broadcast(torch.from_numpy(shapes)))
        ).items():
            data = self.broadcast(torch.from_numpy(arrays[name]).reshape(-1))
            arrays[name] = on_host(data).reshape(shape)
        store.restore(arrays)


_groups: weakref.WeakKeyDictionary[object, TorchWorkers] = weakref.WeakKeyDictionary()


def ranks_of(group: dist.ProcessGroup | None) -> TorchWorkers:
    """One object for each group, by which sharded tables know that they travel together."""
    key = group or dist.group.WORLD
    if key not in _groups:
        _groups[key] = TorchWorkers(None if key is dist.group.WORLD else group)
    return _groups[key]
