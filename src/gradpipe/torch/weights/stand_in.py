"""A table's weight or gradient, as a tensor that stock code can be handed.

Both are tensors of shape ``(0, dim)``, which stand for a `TableValue`. Each operation on one gives
what it would on a matrix, or raises. `operations.py` does those that read or write rows.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gradpipe.torch import quirks

from . import operations
from .operations import Call, Refusal, names
from .values import TableValue

unobserved = torch._C.DisableTorchFunctionSubclass  # A context in which these are plain tensors.
observed = torch._C._EnableTorchFunction
STAMP_SHAPE = torch.Size([1])  # That of a weight's entry in a state_dict.

# These concern the tensor, and none of its values.
BOOKKEEPING = names("""
    size dim ndimension numel nelement element_size stride storage_offset len hash dir
    data_ptr const_data_ptr untyped_storage storage _typed_storage get_device dense_dim sparse_dim
    is_floating_point is_complex is_contiguous is_shared is_pinned is_inference is_conj is_neg
    is_signed is_set_to is_same_size _is_view has_names result_type record_stream
    requires_grad_ detach_ retain_grad register_hook register_post_accumulate_grad_hook
    grad backward empty_like new_empty new_zeros new_ones new_full new_tensor
""")
# These keep the values and their order.
CONVERSIONS = names("""
    data detach clone deepcopy contiguous to type type_as cpu cuda float double half bfloat16
    to_dense flatten ravel view view_as reshape reshape_as expand_as
""")
_READING_PROPERTIES = names("T mT H mH real imag data")
_JOINS = names("cat concat concatenate hstack")
_UNSCALE = "amp_foreach_non_finite_check_and_unscale"


class StandIn(Tensor):
    """Stands for its ``value``.

    Without one, it is gradients that were joined into a vector. It then holds the dense ones, and
    ``table_norm`` is the L2 norm of the tables'.
    """

    value: TableValue | None = None
    table_norm = 0.0

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with unobserved():
            name = getattr(func, "__name__", "")
            is_property = name in ("__get__", "__set__", "__delete__")
            if is_property:
                action = name
                name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            call = Call(func, name, args, kwargs or {})
            try:
                return _property(call, action) if is_property else _run(call)
            except Refusal as refusal:
                raise refusal.explained(call, _values_in(call)) from None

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
        raise RuntimeError(
            "A table's weight or gradient cannot be saved as a tensor, since its rows are not in "
            "that. Save model.state_dict(), or what layer.all_rows() gives."
        )


def stand_in(value: TableValue | None, tensor: Tensor) -> StandIn:
    """Make an alias of ``tensor`` that stands for ``value``."""
    with unobserved():
        result = tensor.as_subclass(StandIn)
    result.value = value
    return result


def gradient_for(value: TableValue, model: Tensor) -> StandIn:
    """Make a new tensor that stands for ``value``, with the shape, type and device of ``model``."""
    with unobserved():
        return stand_in(value, torch.empty(model.shape, dtype=model.dtype, device=model.device))


def _stand_ins_in(call: Call) -> list[StandIn]:
    return [leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, StandIn)]


def _values_in(call: Call) -> list[TableValue]:
    return [operand.value for operand in _stand_ins_in(call) if operand.value is not None]


def _property(call: Call, action: str) -> Any:
    """Get or set a property. ``action`` is ``__get__``, ``__set__`` or ``__delete__``."""
    if call.name not in _READING_PROPERTIES:
        if call.name == "shape" and quirks.is_comparing_with_a_saved_entry():
            return STAMP_SHAPE
        return _run_as_it_is(call)
    return _rebind(*call.args) if action == "__set__" else _run(call)


def _run_as_it_is(call: Call) -> Any:
    if call.bare in ("shape", "is_meta", "dim", "ndimension", "size", "numel"):
        operations.check_initializer()
    return call.func(*call.args, **call.kwargs)


def _run(call: Call) -> Any:
    """Do any operation on stand-ins, or raise a `Refusal`."""
    name = call.name
    bare = call.bare
    asks_for_the_type = bare == "type" and len(call.args) == 1 and not any(call.kwargs.values())
    is_our_operation = getattr(call.func, "namespace", None) == "gradpipe"
    if name in BOOKKEEPING or bare in BOOKKEEPING or asks_for_the_type or is_our_operation:
        return _run_as_it_is(call)
    if name.startswith("_foreach_") and hasattr(Tensor, name.removeprefix("_foreach_")):
        return _each(call)
    if call.kwargs.get("out") is not None:
        raise Refusal
    if bare == _UNSCALE:
        return _unscale(*call.args)
    if bare in _JOINS:
        return _joined(call)
    if bare in CONVERSIONS:
        return _converted(call)
    operands = _stand_ins_in(call)
    first = call.first
    if any(operand.value is None for operand in operands):
        return _norm_of_joined(call)
    if bare in ("zeros_like", "ones_like", "full_like") and isinstance(first, StandIn):
        return _filled_like(call, first)
    by_value = tree_map_only(StandIn, lambda operand: operand.value, (call.args, call.kwargs))
    result = operations.run(Call(call.func, name, *by_value), _needs_a_derivative(call))
    if call.in_place:
        return first
    if isinstance(result, TableValue):
        assert result.rows is not None
        dtype = result.rows.values.dtype
        model = operands[0] if dtype.is_floating_point else operands[0].to(dtype)
        return gradient_for(result, model)
    return result.to(operands[0].device) if isinstance(result, Tensor) else result


def _needs_a_derivative(call: Call) -> bool:
    tensors = (leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor))
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _each(call: Call) -> Any:
    """Run a ``_foreach_`` operation on one tensor of each list at a time."""
    method = getattr(Tensor, call.name.removeprefix("_foreach_"))
    count = len(call.args[0])
    lists = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in call.args]
    with observed():
        results = [method(*args, **call.kwargs) for args in zip(*lists, strict=True)]
    return call.args[0] if call.in_place else tuple(results)


def _unscale(grads: list[Tensor], overflow_flag: Tensor, factor: Tensor) -> None:
    """Do ``GradScaler``'s check and unscaling. For a table, neither reads a row."""
    if dense := [grad for grad in grads if not isinstance(grad, StandIn)]:
        torch._amp_foreach_non_finite_check_and_unscale_(dense, overflow_flag, factor)
    for value in (grad.value for grad in grads if isinstance(grad, StandIn)):
        if value is None or not value.gradient:
            raise Refusal
        if not math.isfinite(value.norm):
            overflow_flag.fill_(1)
        value.factor *= float(factor)
        value.overflow_flag = overflow_flag


def _joined(call: Call) -> StandIn:
    """Join gradients into one vector, as code does that then takes their global norm."""
    norms = []
    for operand in _stand_ins_in(call):
        value = operand.value
        if value is not None:
            value.make_whole()
            if not value.gradient or not operand.is_floating_point():
                raise Refusal
        norms.append(operand.table_norm if value is None else value.norm)
    result = stand_in(None, call.func(*call.args, **call.kwargs))
    result.table_norm = math.hypot(*norms)
    return result


def _norm_of_joined(call: Call) -> Tensor:
    if not call.is_plain_norm:
        raise Refusal("joining gradients into one vector keeps only a table's L2 norm")
    dense_norm = call.func(*call.args, **call.kwargs)
    return torch.hypot(dense_norm, dense_norm.new_tensor(call.first.table_norm))


def _converted(call: Call) -> Tensor:
    """Do one of `CONVERSIONS`. The result shares the value if a stock one shares memory."""
    first = call.first
    result = first.clone() if call.bare == "deepcopy" else call.func(*call.args, **call.kwargs)
    if result is first or not isinstance(first, StandIn):  # That only took a type or a device.
        return result
    value = first.value
    shapes = [first.shape] if value is None else [(0,), (0, value.store.dim)]
    reinterprets = call.bare == "view" and result.dtype != first.dtype
    if result.shape not in shapes or reinterprets or not result.is_floating_point():
        raise Refusal
    moved = (result.dtype, result.device) != (first.dtype, first.device)
    copied = call.bare in ("clone", "deepcopy") or call.kwargs.get("copy")
    if value is not None and (moved or copied):
        value = operations.copy_of(value, result.dtype if result.dtype != first.dtype else None)
    converted = stand_in(value, result)
    converted.table_norm = first.table_norm
    return converted


def _filled_like(call: Call, first: StandIn) -> Tensor:
    """Do ``zeros_like`` and its kin.

    Zeros are a gradient to add to. Other numbers are noted, for Adagrad's first state.
    """
    result = call.func(*call.args, **call.kwargs)
    assert first.value is not None
    if call.bare == "zeros_like":
        return stand_in(TableValue.zeros(first.value.store), result)
    number = call.args[1] if len(call.args) > 1 else call.kwargs.get("fill_value", 1)
    result.filled_with = float(number)
    return result


def _rebind(target: StandIn, source: Tensor) -> None:
    """Do ``target.data = source``. What was ``target.data`` keeps its values."""
    old = target.value
    new = getattr(source, "value", source)
    if old is None or new is None:
        raise Refusal
    if old is not new:
        earlier = operations.copy_of(old, None)
        current = dataclasses.replace(old)
        operations.run(Call(Tensor.copy_, "copy_", (current, new), {}), False)
        old.become(earlier)
        target.value = current
    if source.shape == target.shape:
        target.data = source.as_subclass(Tensor)
