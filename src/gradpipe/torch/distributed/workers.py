"""Collectives over ``torch.distributed``."""

from __future__ import annotations

import datetime
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy import ndarray
from torch import Tensor, nn

from gradpipe.common.saved import decode_json, encode_json
from gradpipe.common.signals import PATIENCE, deliver
from gradpipe.optim.gradients import RowGradients
from gradpipe.pipeline.backend import Parameter, Workers, sum_type
from gradpipe.pipeline.reduction import COMPRESSED, buckets
from gradpipe.pipeline.tensors import Native
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.stores.sharded import Arrived, ShardedStore, send_to_all, send_to_owners
from gradpipe.torch.older import last_transfers, store_of_group
from gradpipe.torch.training.backend import THREADS, dtype_name, on_host
from gradpipe.torch.weights.anchor import TableParameter

from . import meeting

_BLOCK_BYTES = 16 << 20
_CPU = torch.device("cpu")


def _as_bytes(tensor: Tensor, device: torch.device) -> Tensor:
    if not tensor.numel():  # PyTorch cannot view no elements as another type.
        return torch.empty(0, dtype=torch.uint8, device=device)
    return tensor.to(device).contiguous().view(-1).view(torch.uint8)


def _from_bytes(data: Tensor, model: Tensor) -> Tensor:
    """Read bytes as any number of rows like those of ``model``, on its device."""
    if not len(data):
        return model.new_empty((0, *model.shape[1:]))
    return data.view(model.dtype).view(-1, *model.shape[1:]).to(model.device)


def _device_types(group: dist.ProcessGroup | None) -> list[str]:
    """List the types of device that the group has a backend for."""
    return [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]


class TorchWorkers(Workers):
    """The ranks of a process group.

    Attributes:
        members: Their ranks among all processes.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.size = dist.get_world_size(group)
        self.rank = dist.get_rank(group)
        self.members = dist.get_process_group_ranks(
            cast(dist.ProcessGroup, group or dist.group.WORLD)
        )
        self._types = _device_types(group)
        self.bytes_sent = 0  # The payload handed to the collectives.
        self._buckets: dict[int, Tensor] = {}
        self._rounds: Counter[str] = Counter()

    @property
    def device(self) -> torch.device:
        """Where data from the host travels: the CPU if the group takes it, or this rank's GPU."""
        if "cpu" in self._types:
            return _CPU
        kind = self._types[0]
        groups: list[Any] = [self.group, dist.group.WORLD]  # A subgroup need not have been bound.
        bound = [group.bound_device_id for group in groups if group and group.bound_device_id]
        if bound:
            return bound[0]
        return torch.device(kind, torch.get_device_module(kind).current_device())

    def _wait(self, transfer: dist.Work | None, device: torch.device | None = None) -> None:
        """Wait for a transfer in slices, since Python runs no signal's handler in ``wait``.

        That is only for the CPU: NCCL gives up for good when a wait runs out.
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
        """Say whether all ranks call this within that time. They all get the same answer."""
        return meeting.meet(self._store, self.rank, self.size, seconds)

    def greatest(self, name: str, number: int) -> int:
        """Return the greatest of the numbers that all ranks give under this name."""
        self._rounds[name] += 1
        keys = [f"gradpipe/{name}/{self._rounds[name]}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], str(number))
        return max(int(self._store.get(key)) for key in keys)

    # Collectives

    def stack(self, data: Tensor, length: int) -> Tensor:
        """Gather all ranks' bytes on the host, each padded to ``length``."""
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

    def total(self, statistics: Native) -> Native:
        return self.agree(np.array(statistics, np.float64)).sum(axis=0)

    def highest(self, statistic: Native) -> Native:
        return self.agree(np.array([statistic], np.float64)).max()

    def sum(
        self, values: Sequence[Native], factors: Sequence[Native], compression: str | None
    ) -> list[Native]:
        """Sum over the ranks. The results are views of buckets, which the next call overwrites."""
        kinds = [self._travels_as(value, compression) for value in values]
        sums = []
        transfers = []
        for number, members in enumerate(buckets(kinds, [value.nbytes for value in values])):
            sizes = [values[i].numel() for i in members]
            bucket = self._bucket(number, sum(sizes), *kinds[members[0]])
            for i, part in zip(members, bucket.split(sizes), strict=True):
                sums.append(part.view(values[i].shape))
                torch.mul(values[i].to(bucket.device), float(factors[i]), out=sums[-1])
            transfer = dist.all_reduce(bucket, group=self.group, async_op=True)
            transfers.append((transfer, bucket.device))
            self.bytes_sent += bucket.nbytes
        for transfer, device in transfers:
            self._wait(transfer, device)
        pairs = zip(sums, values, strict=True)
        return [total.to(value if compression else value.device) for total, value in pairs]

    def _travels_as(
        self, value: Tensor, compression: str | None
    ) -> tuple[torch.dtype, torch.device]:
        dtype = COMPRESSED[compression] if compression else sum_type(dtype_name(value.dtype))
        device = value.device if value.device.type in self._types else self.device
        return getattr(torch, dtype), device

    def _bucket(self, number: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return a vector of this form, which is the last step's if that had the same."""
        bucket = self._buckets.get(number)
        if bucket is None or (len(bucket), bucket.dtype, bucket.device) != (size, dtype, device):
            bucket = torch.empty(size, dtype=dtype, device=device)
            self._buckets[number] = bucket
        return bucket

    def gather(self, tensors: Sequence[Native]) -> list[Native]:
        """Send all tensors as one message, which is padded to the longest of any rank."""
        parts = [_as_bytes(tensor, self.device) for tensor in tensors]
        sizes = self.agree(np.array([len(part) for part in parts], np.int64))  # By rank and tensor.
        lengths = sizes.sum(axis=1)
        missing = int(lengths.max() - lengths[self.rank])
        message = torch.cat([*parts, torch.zeros(missing, dtype=torch.uint8, device=self.device)])
        messages = self._all_gather(message) if len(message) else [message] * self.size
        parts_by_rank = [
            messages[rank][: lengths[rank]].split(sizes[rank].tolist()) for rank in range(self.size)
        ]
        return [
            _from_bytes(torch.cat([received[number] for received in parts_by_rank]), tensor)
            for number, tensor in enumerate(tensors)
        ]

    def _all_to_all(self, data: ndarray, sent: list[int], received: list[int]) -> ndarray:
        given = torch.from_numpy(data).to(self.device)
        result = given.new_empty(sum(received))
        self._wait(dist.all_to_all_single(result, given, received, sent, self.group, async_op=True))
        return on_host(result)

    def exchange(self, parts: Sequence[ndarray], sizes: list[int] | None = None) -> list[ndarray]:
        """See `gradpipe.tables.stores.peers.Peers`."""
        sent = [len(part) for part in parts]
        one_each = [1] * self.size
        sizes = sizes or self._all_to_all(np.array(sent), one_each, one_each).tolist()
        self.bytes_sent += sum(sent) - sent[self.rank]
        return np.split(self._all_to_all(np.concatenate(parts), sent, sizes), np.cumsum(sizes)[:-1])

    def to_owners(
        self, stores: Sequence[Any], ids: Sequence[Native], rows: Sequence[Native]
    ) -> list[tuple[Native, Native]]:
        as_bytes = [on_host(matrix.contiguous().view(torch.uint8)) for matrix in rows]
        arrived = ShardedStore.to_owners(stores, [on_host(vector) for vector in ids], as_bytes)
        return [
            (torch.from_numpy(handles), _from_bytes(torch.from_numpy(data).reshape(-1), matrix))
            for (handles, data), matrix in zip(arrived, rows, strict=True)
        ]

    def share_rows(
        self, group: StoreGroup, rows: RowGradients, compression: str | None
    ) -> list[RowGradients]:
        values = torch.from_numpy(rows.values)
        if compression is not None:
            values = values.to(getattr(torch, COMPRESSED[compression]))
        counts = np.diff(rows.starts[0])
        sent = Arrived(counts, rows.ids, on_host(_as_bytes(values, torch.device("cpu"))))
        if group.stores[0].replicated:
            arrived = send_to_all(self, group, sent, THREADS)
        else:
            arrived = send_to_owners(group, sent, values.element_size(), THREADS)
        results = []
        for counts, handles, data in arrived:
            floats = on_host(_from_bytes(torch.from_numpy(data), values))
            results.append(RowGradients.joined(group.widths.dims, counts, handles, floats))
        return results

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Return the first rank's tensor, which may be of another length."""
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
        trained = [parameter.native for parameter in parameters]
        tensors = {id(t): t for t in (*model.parameters(), *model.buffers(), *trained)}
        for tensor in tensors.values():
            if isinstance(tensor, TableParameter) or hasattr(tensor, "device_mesh"):  # Or FSDP's.
                continue
            data = _as_bytes(tensor.detach(), self.device)
            self._wait(dist.broadcast(data, group=self.group, group_src=0, async_op=True))
            if len(data):
                tensor.copy_(data.view(tensor.dtype).view(tensor.shape))
        for tensor in tensors.values():
            if isinstance(tensor, TableParameter) and tensor.store.replicated:
                fingerprints = self.agree(np.array([tensor.store.fingerprint()]))
                if (fingerprints != fingerprints[0]).any():
                    self._copy_table(tensor.store)

    def _copy_table(self, store: Store) -> None:
        """Replace every rank's copy of a table by the first one's."""
        assert store.local is not None
        arrays = store.local.snapshot(for_copy=True)
        shapes = encode_json({name: array.shape for name, array in arrays.items()})
        first_shapes = decode_json(on_host(self.broadcast(torch.from_numpy(shapes))))
        for name, shape in first_shapes.items():
            data = self.broadcast(torch.from_numpy(arrays[name]).reshape(-1))
            arrays[name] = on_host(data).reshape(shape)
        store.restore(arrays)


_groups: weakref.WeakKeyDictionary[object, TorchWorkers] = weakref.WeakKeyDictionary()


def ranks_of(group: dist.ProcessGroup | None) -> TorchWorkers:
    """Return the one object for a group, by which sharded tables know that they travel together."""
    key = group or dist.group.WORLD
    if key not in _groups:
        _groups[key] = TorchWorkers(None if key is dist.group.WORLD else group)
    return _groups[key]
