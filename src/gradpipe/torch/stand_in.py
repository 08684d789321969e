"""What stock code may do with a table's weight or gradient. All of that is decided here.

Both are tensors of one element, which stand for a `Value`. An operation listed below gives what it
would on a matrix. Any other warns, runs on the one element, and changes no row.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import init
from .._callers import called_from, warn
from .backend import several_ranks
from .values import Rows, Value, align, unaligned

unobserved = torch._C.DisableTorchFunctionSubclass  # A context in which these are plain tensors.
observed = torch._C._EnableTorchFunction


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They concern the parameter, and none of its values.
_BOOKKEEPING = _names("""
    size dim ndimension numel nelement element_size stride storage_offset len hash dir type
    data_ptr const_data_ptr untyped_storage storage _typed_storage get_device dense_dim sparse_dim
    is_floating_point is_complex is_contiguous is_shared is_pinned is_inference is_conj is_neg
    is_signed is_set_to is_same_size _is_view has_names result_type record_stream
    requires_grad_ detach_ retain_grad register_hook register_post_accumulate_grad_hook
    grad backward
    empty_like ones_like full_like new_empty new_zeros new_ones new_full new_tensor
""")
_READING_PROPERTIES = _names("T mT H mH real imag data")
_CONVERSIONS = _names("""
    data detach clone deepcopy contiguous to type type_as cpu cuda float double half bfloat16
    to_dense flatten ravel view view_as reshape reshape_as
""")
_ELEMENTWISE = _names("""
    add sub subtract mul multiply div divide true_divide truediv neg negative lerp addcmul addcdiv
    radd rsub rmul clamp clip clamp_min clamp_max maximum minimum nan_to_num abs square pow sqrt
    sign tanh round where masked_fill ne gt lt ge le isclose isfinite isnan isinf invert
""")
_SCALING = {"mul": 1, "rmul": 1, "multiply": 1, "div": -1, "truediv": -1, "divide": -1}
_NORMS = _names("norm linalg_vector_norm")
_REDUCTIONS = _NORMS | _names("sum max min amax amin any count_nonzero equal allclose dot inner")
_WEIGHT_REDUCTIONS = _REDUCTIONS | _names("mean std var all")  # Over the ids that have rows.
# A gradient's element is its L2 norm, which answers these.
_OF_THE_NORM = _names("item float_ tolist")
_CHECKS = _names("isfinite isnan isinf")
_REFUSED = object()


class StandIn(Tensor):
    """Without a ``value``, it is several gradients joined, with a norm for each table's."""

    value: Value | None = None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with unobserved():
            name, kwargs = getattr(func, "__name__", ""), kwargs or {}
            if name in ("__get__", "__set__", "__delete__"):
                setting, name = name == "__set__", getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
                if name not in _READING_PROPERTIES:
                    return func(*args, **kwargs)
                if setting:
                    return _rebind(*args)
            return _Call(func, name, args, kwargs).run()

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch does not send this one to ``__torch_function__``."""
        return self.__torch_function__(Tensor.set_, (), (self, *args), kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        if self.value is None or self.value.rows is None or not self.value.gradient:
            return "<stands for a table's rows>"
        return f"<a table's gradient: {len(self.value.rows.keys):,} rows, norm {self.value.norm:g}>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.value is not None and (self.value.rows is None or len(self.value.rows.keys)):
            warn(
                "A table's weight or gradient is being saved, but its rows are not in the tensor. "
                "Save model.state_dict(), which holds them."
            )
        with unobserved():
            return _element(self).detach().__reduce_ex__(protocol)


def stand_in(value: Value | None, like: Tensor) -> StandIn:
    """A tensor for ``value``, which shares ``like``'s memory."""
    with unobserved():
        result = like.as_subclass(StandIn)
    result.value = value
    return result


def gradient_for(value: Value, like: Tensor) -> StandIn:
    with unobserved():
        return stand_in(value, _norm_of(value, like))


def _norm_of(value: Value, like: Tensor) -> Tensor:
    norm = value.norm
    if math.isfinite(norm) and like.is_floating_point():
        norm = min(norm, torch.finfo(like.dtype).max)
    return torch.full((1,), norm, dtype=like.dtype, device=like.device)


def _element(tensor: StandIn) -> Tensor:
    """A plain tensor, whose changes go nowhere."""
    if tensor.value is not None and tensor.value.gradient:
        return _norm_of(tensor.value, tensor)
    return tensor.as_subclass(Tensor).clone()


def _is_number(operand: object) -> bool:
    if isinstance(operand, Tensor):
        plain = not isinstance(operand, StandIn) and not operand.requires_grad
        return plain and operand.shape in ((), (1,))
    return isinstance(operand, int | float)


def _rebind(target: StandIn, source: Tensor) -> None:
    """``target.data = source``. What was ``target.data`` keeps its values."""
    old = target.value
    if old is not None and old is not getattr(source, "value", None):
        target.value = dataclasses.replace(old)
        if old.rows is None and old.usable:
            old.rows = old.read()
        with torch.no_grad():
            _Call(Tensor.copy_, "copy_", (target, source), {}).run()
    if source.shape == target.shape:
        target.data = source.as_subclass(Tensor)


class _Call:
    """One operation with a `StandIn` among its operands."""

    def __init__(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> None:
        self.func, self.name, self.args, self.kwargs = func, name, args, kwargs
        bare = name.strip("_")
        assigning = name.startswith("__i") and bare[1:] in _ELEMENTWISE
        self.in_place = assigning or name == "__setitem__" or (name[-1:] == "_" != name[-2:-1])
        self.bare = "float_" if name == "__float__" else bare[1:] if assigning else bare

    def run(self) -> Any:
        name, bare = self.name, self.bare
        converts = bare == "type" and (len(self.args) > 1 or any(self.kwargs.values()))
        if (name in _BOOKKEEPING or bare in _BOOKKEEPING) and not converts:
            return self._bookkeeping()
        if name.startswith("_foreach_") and hasattr(Tensor, name.removeprefix("_foreach_")):
            return self._each()
        leaves = tree_leaves((self.args, self.kwargs))
        self.operands = [leaf for leaf in leaves if isinstance(leaf, StandIn)]
        self.values = [operand.value for operand in self.operands if operand.value is not None]
        self.gradients = all(value.gradient for value in self.values)
        self.others = [x for x in leaves if isinstance(x, Tensor) and not isinstance(x, StandIn)]
        self.first = self.args[0] if self.args else self.kwargs.get("tensor")
        result = _REFUSED if self.kwargs.get("out") is not None else self._served()
        return self._refuse() if result is _REFUSED else result

    def _bookkeeping(self) -> Any:
        if self.bare in ("dim", "size") and called_from("torch.nn.init", 6):
            raise ValueError(f"nn.init cannot take a table's shape. {_REMEDIES['set']}")
        asks_for_an_axis = self.bare == "size" and (self.args[1:] or self.kwargs)
        if (asks_for_an_axis or self.bare == "len") and not called_from("_dynamo.convert_frame"):
            warn(
                "A table's weight is a placeholder with one element. Use layer.dim for the width "
                "of its rows, and len(layer.table) for their number."
            )
        return self.func(*self.args, **self.kwargs)

    def _on_elements(self) -> Any:
        args, kwargs = tree_map_only(StandIn, _element, (self.args, self.kwargs))
        return self.func(*args, **kwargs)

    def _each(self) -> Any:
        method, count = getattr(Tensor, self.name.removeprefix("_foreach_")), len(self.args[0])
        lists = [a if isinstance(a, list | tuple) else [a] * count for a in self.args]
        with observed():
            results = [method(*own, **self.kwargs) for own in zip(*lists, strict=True)]
        return self.args[0] if self.in_place else tuple(results)

    def _served(self) -> Any:
        bare, first = self.bare, self.first
        if self.gradients and (result := self._by_norms()) is not _REFUSED:
            return result
        if len(self.values) < len(self.operands):
            return _REFUSED
        if bare in _CONVERSIONS:
            return self._converted()
        value = first.value if isinstance(first, StandIn) else None
        if bare == "zeros_like" and value is not None:
            return gradient_for(Value.zeros(value.store), self._on_elements())
        if bare in ("normal", "uniform") and value is not None and value.rows is None:
            return self._initialised(value)
        differentiated = torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (*self.operands, *self.others)
        )
        widths = {value.store.dim for value in self.values}
        if differentiated or len(widths) > 1 or not all(value.usable for value in self.values):
            return _REFUSED
        if value is not None and value.gradient and self.name == "zero_":
            value.clear()
            return first
        if self.name == "copy_":
            return _REFUSED if value is None else self._copied(value, self.args[1])
        if not all(map(_is_number, self.others)) or (self.in_place and value is None):
            return _REFUSED
        if bare in _SCALING and self._scales(value):
            assert value is not None
            scaled = value if self.in_place else value.copy()
            scaled.factor *= float(self.args[1]) ** _SCALING[bare]
            return first if self.in_place else gradient_for(scaled, first)
        if bare in (_REDUCTIONS if self.gradients else _WEIGHT_REDUCTIONS):
            return self._reduced()
        return self._elementwise(value) if bare in _ELEMENTWISE else _REFUSED

    def _by_norms(self) -> Any:
        """What reads no row of a gradient, so that clipping by norm and loss scaling are cheap."""
        bare, args, kwargs = self.bare, self.args, self.kwargs
        if bare in _NORMS:
            order = args[1] if len(args) > 1 else kwargs.get("p", kwargs.get("ord"))
            whole = len(args) < 3 and kwargs.get("dim") is None
            return self._on_elements() if whole and order in (2, "fro", None) else _REFUSED
        joined = not self.values
        squares = bare == "square" or (bare == "pow" and args[1:] == (2,))
        # With several ranks, only the norm shows another's overflow.
        decides = bare in _CHECKS and (
            several_ranks() or all(math.isfinite(v.norm) for v in self.values)
        )
        if bare in _OF_THE_NORM or (joined and squares) or decides:
            return self._on_elements()
        if bare in ("cat", "concat", "concatenate", "hstack") or (joined and bare in _CONVERSIONS):
            return stand_in(None, self._on_elements())
        if bare == "amp_foreach_non_finite_check_and_unscale" and not joined:
            self._on_elements()
            for value in self.values:
                value.factor *= float(args[2])
            return None
        return _REFUSED

    def _scales(self, value: Value | None) -> bool:
        by_a_number = len(self.args) == 2 and _is_number(self.args[1]) and not self.kwargs
        if not (by_a_number and value is not None and value.gradient):
            return False
        return _SCALING[self.bare] > 0 or float(self.args[1]) != 0

    def _converted(self) -> Any:
        first = self.first
        if not isinstance(first, StandIn):  # It only takes a table's type or device.
            return self._on_elements()
        assert first.value is not None
        result = first.clone() if self.bare == "deepcopy" else self.func(*self.args, **self.kwargs)
        if result is first:
            return result
        if result.shape != (1,) or not result.is_floating_point():
            return _REFUSED
        if result.data_ptr() == first.data_ptr():
            return stand_in(first.value, result)
        return stand_in(first.value.copy(), result) if first.value.usable else _REFUSED

    def _initialised(self, value: Value) -> Any:
        """A table that has no rows yet takes the distribution for its first values."""
        options, contents = value.store.options, value.store.contents
        if contents is None or contents.head.revision or callable(options.initializer):
            return _REFUSED
        names = ("mean", "std") if self.bare == "normal" else ("a", "b")
        given = dict(zip(names, self.args[1:], strict=False)) | self.kwargs
        low = given.get(names[0], given.get("from", 0.0))
        high = given.get(names[1], given.get("to", 1.0))
        kind = init.Normal(high, low) if self.bare == "normal" else init.Uniform(low, high)
        value.store.set_initializer(kind)
        return self.first

    def _copied(self, value: Value, source: Tensor) -> Any:
        if isinstance(source, StandIn):
            assert source.value is not None
            aligned = align([source.value] if value.rows is not None else [source.value, value])
            if aligned is None:
                return _REFUSED
            rows, kind = unaligned(aligned[0], aligned[1][0]), source.value.store.space.kind
            written = value.write(rows, source.value.gradient, kind)
        else:
            fits = source.dim() == 2 and source.shape[1] == value.store.dim
            base = 0.0 if value.gradient else 1.0
            written = fits and value.write(Rows.of_matrix(source, base), value.gradient, "int64")
        return self.first if written else _REFUSED

    def _on_matrices(self, matrices: Sequence[Tensor]) -> Any:
        each = iter(matrices)

        def operand(tensor: Tensor) -> Tensor:
            return next(each) if isinstance(tensor, StandIn) else tensor.cpu()

        args, kwargs = tree_map_only(Tensor, operand, (self.args, self.kwargs))
        return self.func(*args, **kwargs)

    def _reduced(self) -> Any:
        if (aligned := align(self.values)) is None:
            return _REFUSED
        matrices = [matrix if self.gradients else matrix[:-2] for matrix in aligned[1]]
        result = self._on_matrices([matrix.reshape(-1) for matrix in matrices])
        if isinstance(result, bool):
            return result
        given = [*self.args[2 if self.bare in _NORMS else 1 :], self.kwargs.get("dim")]
        along_an_axis = any(
            isinstance(x, int | tuple | list) and type(x) is not bool for x in given
        )
        if along_an_axis or not isinstance(result, Tensor) or result.dim():
            return _REFUSED
        return result.to(self.operands[0].device)

    def _elementwise(self, target: Value | None) -> Any:
        if (aligned := align(self.values)) is None:
            return _REFUSED
        matrix = self._on_matrices(aligned[1])
        if not isinstance(matrix, Tensor):
            return _REFUSED
        rows = unaligned(aligned[0], matrix)
        if self.gradients and rows.base and matrix.dtype != torch.bool:
            return _REFUSED  # It would give every id a gradient.
        gradient = not rows.base and any(value.gradient for value in self.values)
        store = max((value.store for value in self.values), key=lambda s: s.space.kind is not None)
        if not self.in_place:
            result = Value(store, rows, gradient)
            return stand_in(result, self.operands[0].detach().clone())
        assert target is not None
        return self.first if target.write(rows, gradient, store.space.kind) else _REFUSED

    def _refuse(self) -> Any:
        target = self.first if self.in_place and isinstance(self.first, StandIn) else None
        if target is not None and target.value is not None:
            target.value.refuse_change()
        topic = "gradient" if self.gradients else "read" if target is None else "set"
        message = (
            f"{self.name}() met the one-element placeholder for a table's "
            f"{'gradient' if self.gradients else 'weight'}, and does not reach the rows. "
            f"{_REMEDIES[topic]}"
        )
        try:
            result = self._on_elements()
        except (RuntimeError, IndexError, ValueError) as error:
            raise type(error)(f"{message} ({error})") from error
        warn(message)
        return result if target is None or result is None else target


_REMEDIES = {
    "gradient": "List a processor instead: gp.MapGradient and gp.PrintGradient see the rows.",
    "read": (
        "To read them, call the layer on ids, or use layer.table.lookup(layer.table.keys()). In "
        "place of a regulariser, use weight_decay or penalise the layer's output. To average a "
        "table with max_rows or ttl, let the copy share it with table=."
    ),
    "set": (
        "Give the layer an initializer=, or call layer.table.upsert(ids, rows). To average "
        "weights, use lerp_() or torch.optim.swa_utils."
    ),
}
