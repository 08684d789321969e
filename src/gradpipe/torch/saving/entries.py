"""Entries of a ``state_dict`` whose size is not known in advance.

Such an entry is one uint8 tensor, with a row of packed arrays for each rank that has a part. So it
passes through any tool that carries tensors. ``torch.distributed.checkpoint`` loads into the
present entry, in place, so the tensor also speaks that library's protocol for sharded objects.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradpipe.common.saved import Arrays, reading
from gradpipe.saving.format.packing import unpack
from gradpipe.saving.schema import Schema
from gradpipe.torch import quirks
from gradpipe.torch.distributed.workers import TorchWorkers
from gradpipe.torch.training.backend import as_numpy
from gradpipe.torch.weights.operations import Call, names
from gradpipe.torch.weights.stand_in import BOOKKEEPING, CONVERSIONS, unobserved

_KEPT = frozenset(("data", "detach", "clone", "contiguous", "cpu", "to", "new_empty"))
_HARMLESS = names("requires_grad_ share_memory_ detach_")
_CARRYING = (
    BOOKKEEPING
    | CONVERSIONS
    | names("""
    get set repr format array numpy pin_memory eq ne equal isclose allclose isfinite isnan isinf
    broadcast zeros_like
""")
)


@dataclass(eq=False)
class Provenance:
    """What an entry and its aliases know.

    Attributes:
        owner: A weak reference to what it describes. A copy has none.
        load: Loads a new content into the owner, as changing a stock entry in place would.
        ranks: Those that each have a part.
        partial: Whether the entry has only this rank's.
        copies: Whether each part is a whole table, which needs all of a sharded one's.
        keys: Its names in a model's state.
        layers: The schemas that a table's entry notes, by their layers' prefixes.
        planned: In a distributed save, a weak reference to the first item that was planned for it.
        lengths: In a distributed save, the bytes of a part under each of its names.
        announced: In a distributed load, the shape that the saved entry has.
        expected: In a distributed load, how many parts this rank waits for.
        arrived: In a distributed load, the parts that have come, by name and by row.
    """

    owner: Callable[[], Any]
    load: Callable[[Any, Tensor, Provenance], None]
    ranks: TorchWorkers | None = None
    partial: bool = False
    copies: bool = False
    keys: list[str] = field(default_factory=list)
    layers: dict[str, Schema] = field(default_factory=dict)
    planned: Callable[[], Any] = NoneType
    lengths: dict[str, int] = field(default_factory=dict)
    announced: Sequence[int] = ()
    expected: int = 0
    arrived: dict[str, dict[int, Tensor]] = field(default_factory=dict)

    def __deepcopy__(self, memo: object = None) -> Provenance:
        return replace(self, owner=NoneType, planned=NoneType, lengths={}, expected=0, arrived={})


class _AnySize(Sequence[int]):
    """Agrees with the size that a checkpoint has, and notes it."""

    def __init__(self, note: Callable[[Sequence[int]], object]) -> None:
        self._note = note

    def __eq__(self, other: Any) -> bool:
        self._note(other)
        return True

    def __getitem__(self, index: Any) -> Any:
        return (0, 0)[index]

    def __len__(self) -> int:
        return 2


class _Inlet:
    """What the checkpoint's reader copies one part into."""

    def __init__(self, take: Callable[[Tensor], None]) -> None:
        self.copy_ = take

    def detach(self) -> _Inlet:
        return self

    def size(self, axis: int | None = None) -> Any:
        return _AnySize(len) if axis is None else 0


class StateEntry(Tensor):
    """A tensor that is saved as a plain one, and that knows what it is the state of."""

    provenance: Provenance

    @classmethod
    def of(cls, tensor: Tensor, provenance: Provenance) -> Any:
        entry = tensor.as_subclass(cls)
        entry.provenance = provenance
        return entry

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # It reads a property, such as `data`.
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        first = args[0] if args else None
        with unobserved():
            if Call(func, name, args, {}).in_place:
                return _changed(func, name, args, kwargs or {})
            result = func(*args, **kwargs or {})
            kept = name in _KEPT and result is not first
            if not (kept and isinstance(first, StateEntry) and result.dtype == first.dtype):
                return result
            aliased = result.data_ptr() == first.data_ptr()
            return first.of(
                result, first.provenance if aliased else first.provenance.__deepcopy__()
            )

    def plain(self) -> Tensor:
        with unobserved():
            return self.as_subclass(Tensor)

    def replace_content(self, content: Tensor) -> None:
        if (owner := self.provenance.owner()) is not None:
            self.provenance.load(owner, content, self.provenance)
        with unobserved():
            self.data = content.to(self.device, self.dtype)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.provenance.partial and quirks.checkpoint_is_sent_to_a_process():
            raise TypeError(
                "One rank's part of a table or of a window cannot be saved by another process. "
                "Use async_save's default, a thread."
            )
        return self.plain().__reduce_ex__(protocol)

    def __get_tensor_shard__(self, index: Any) -> Any:
        return self.plain()


def _changed(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """Do an operation in place, which on a stock entry would change the model, or refuse it."""
    targets = args[0] if isinstance(args[0], list | tuple) else args[:1]
    if name == "copy_" and isinstance(args[0], StateEntry):
        args[0].replace_content(args[1].detach().clone())
        return args[0]
    if name not in _HARMLESS and any(isinstance(target, StateEntry) for target in targets):
        raise _refusal(name)
    return func(*args, **kwargs)


def _refusal(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} cannot be used on a table's entry in a state_dict(), which does not hold its rows "
        "as a matrix. To read them, use layer.all_rows(). To average models, use lerp_() on their "
        "parameters, or torch.optim.swa_utils."
    )


class Stamp(StateEntry):
    """A table's ``weight``. It can be moved, cast and compared, but not computed with."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        call = Call(func, name, args, kwargs or {})
        finds_the_end = call.bare == "getitem" and args[1] == -1  # As safetensors does.
        if not (call.in_place or call.bare in _CARRYING or name in _CARRYING or finds_the_end):
            raise _refusal(name)
        result = super().__torch_function__(func, types, args, kwargs)
        if type(result) is Tensor and call.bare in CONVERSIONS and isinstance(args[0], Stamp):
            return Stamp.of(result, args[0].provenance.__deepcopy__())
        return result


class Parts(StateEntry):
    """A table's or a window's entry: uint8 ``[parts, bytes]``."""

    stamp: Stamp  # A table's other entry.

    def size(self, *axis: Any, **named: Any) -> Any:
        if not (axis or named) and quirks.checkpoint_planner_is_comparing_sizes():
            return _AnySize(lambda size: setattr(self.provenance, "announced", size))
        return self.plain().size(*axis, **named)

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        """Tell a distributed save which parts this rank writes under the name ``fqn``."""
        from torch.distributed.checkpoint import metadata, planner

        provenance = self.provenance
        ranks = provenance.ranks
        count, length = self.shape
        rows = list(range(count))
        first_item = provenance.planned()
        has_other_name = first_item is not None and first_item.index.fqn != fqn
        if has_other_name:  # It is saved under that one, and here as nothing.
            count = length = 0
            rows = [0]
        elif provenance.partial and ranks is not None:
            count = ranks.size
            length = ranks.greatest(fqn, length)
            rows = [ranks.rank]
        provenance.lengths[fqn] = length
        provenance.expected = 0
        items = [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, (row, 0)),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    _chunk(row, length),
                    metadata.TensorProperties(dtype=torch.uint8),
                    torch.Size((count, length)),
                ),
            )
            for row in rows
        ]
        if not has_other_name:
            provenance.planned = weakref.ref(items[0])
        return items

    def __create_chunk_list__(self) -> list[Any]:
        """Tell a distributed load which parts this rank needs."""
        provenance = self.provenance
        count, length = provenance.announced or self.shape
        if not count and len(provenance.keys) == 1:
            raise RuntimeError(
                f"{provenance.keys[0]} was saved once, under the name of another layer that shared "
                "its table. Share the table in this model too, with table=."
            )
        ranks = provenance.ranks
        rows = list(range(count))
        if ranks is not None and ranks.size == count and not provenance.copies:
            rows = [ranks.rank]
        provenance.expected = len(rows) or provenance.expected
        return [_chunk(row, length) for row in rows]

    def __get_tensor_shard__(self, index: Any) -> Any:
        """Give a distributed save one part, or give a load what to copy one into."""
        provenance = self.provenance
        row = index.offset[0]
        if provenance.expected:
            return _Inlet(lambda part: self._arrive(index.fqn, row, part))
        if not (length := provenance.lengths[index.fqn]):
            return torch.zeros((0, 0), dtype=torch.uint8, device="cpu")
        if not provenance.partial:
            return self.plain()[row : row + 1]
        part = self.plain()[:1]
        return torch.nn.functional.pad(part, (0, length - part.shape[1]))

    def _arrive(self, fqn: str, row: int, part: Tensor) -> None:
        provenance = self.provenance
        parts = provenance.arrived.setdefault(fqn, {})
        parts[row] = part
        if len(parts) == provenance.expected:
            del provenance.arrived[fqn]
            provenance.partial = len(parts) < max(provenance.announced[0], row + 1)
            self.replace_content(
                part if len(parts) == 1 else torch.cat([parts[n] for n in sorted(parts)])
            )


def _chunk(row: int, length: int) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size((row, 0)), torch.Size((min(length, 1), length)))


def parts_in(entry: object, source: str) -> list[Arrays]:
    """Unpack the arrays of each part, from what was saved of a `Parts`."""
    with reading(source):
        if not isinstance(entry, Tensor) or entry.dtype != torch.uint8 or entry.dim() != 2:
            raise ValueError(
                "it should be a matrix of bytes, so it has been cast or averaged. Convert only "
                "the entries of a state that are floating point"
            )
        return [unpack(row) for row in np.ascontiguousarray(as_numpy(entry))]
