"""Collectives over ``torch.distributed``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy import ndarray
from torch import Tensor, nn

from ..pipeline.allreduce import COMPRESSED, buckets
from ..pipeline.backend import Parameter, Workers
from ..pipeline.gradients import wide
from ..stores import snapshot
from ..stores.protocol import Store
from .anchor import TableParameter
from .backend import dtype_name, on_host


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


class TorchWorkers(Workers):
    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.size, self.rank = dist.get_world_size(group), dist.get_rank(group)
        on_gpu = dist.get_backend(group) == "nccl"
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )
        self.bytes_sent = 0  # The payload handed to the collectives.
        self._buckets: list[Tensor] = []

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        tensor = tensor.to(self.device)
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor, self.group)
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
        kinds = [(getattr(torch, n), v.device) for n, v in zip(names, values, strict=True)]
        results, transfers = [], []
        for number, members in enumerate(buckets(kinds, [value.nbytes for value in values])):
            sizes = [values[i].numel() for i in members]
            bucket = self._bucket(number, sum(sizes), *kinds[members[0]])
            for i, part in zip(members, bucket.split(sizes), strict=True):
                results.append(part.view(values[i].shape))
                torch.mul(values[i], float(factors[i]), out=results[-1])
            transfers.append(dist.all_reduce(bucket, group=self.group, async_op=True))
            self.bytes_sent += bucket.nbytes
        for transfer in transfers:
            transfer.wait()
        return [r.to(v.dtype) if compression else r for r, v in zip(results, values, strict=True)]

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

    def exchange(self, parts: Sequence[Tensor], counts: list[int] | None = None) -> list[Tensor]:
        """Send ``parts[r]`` to rank ``r``, and return what each sent, of lengths ``counts``."""
        like = parts[0]
        sent = [len(part) for part in parts]
        if counts is None:
            incoming = torch.empty(self.size, dtype=torch.int64, device=self.device)
            dist.all_to_all_single(
                incoming, torch.tensor(sent, device=self.device), group=self.group
            )
            counts = incoming.tolist()
        width = like.element_size() * like.shape[1:].numel()
        data = _as_bytes(torch.cat(list(parts)), self.device)
        received = torch.empty(sum(counts) * width, dtype=torch.uint8, device=self.device)
        sizes = [[count * width for count in side] for side in (counts, sent)]
        dist.all_to_all_single(received, data, sizes[0], sizes[1], group=self.group)
        self.bytes_sent += len(data) - sent[self.rank] * width
        return list(_from_bytes(received, like).split(counts))

    def to_owners(self, store: Any, ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        return store.to_owners(ids, rows)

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
            data = _as_bytes(tensor.detach(), self.device)
            dist.broadcast(data, group=self.group, group_src=0)
            if len(data):
                tensor.copy_(data.view(tensor.dtype).view(tensor.shape))
        stores = [t.table._store for t in tensors.values() if isinstance(t, TableParameter)]
        for store in (store for store in stores if store.copied):
            prints = self.agree(np.array([store.fingerprint()]))
            if (prints != prints[0]).any():
                self._copy_table(store)

    def _copy_table(self, store: Store) -> None:
        arrays = store.snapshot()
        shapes = snapshot.encode_json({name: array.shape for name, array in arrays.items()})
        for name, shape in snapshot.decode_json(
            on_host(self.broadcast(torch.from_numpy(shapes)))
        ).items():
            data = self.broadcast(torch.from_numpy(arrays[name]).reshape(-1))
            arrays[name] = on_host(data).reshape(shape)
        store.restore(arrays)
