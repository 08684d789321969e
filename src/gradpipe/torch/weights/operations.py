"""The stock operations that can be done exactly on a table's rows. All others are refused."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gradpipe import init
from gradpipe.tables.stores.local import LocalStore
from gradpipe.torch import quirks

from .values import Aligned, KeyedRows, Sources, TableValue, align, is_split, unaligned


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_POWERS = {"mul": 1, "rmul": 1, "multiply": 1, "div": -1, "truediv": -1, "divide": -1}
_LINEAR = names("add radd sub rsub subtract neg negative lerp addcmul true_divide") | set(_POWERS)
_ELEMENTWISE = _LINEAR | names("""
    clamp clip clamp_min clamp_max maximum minimum nan_to_num abs square pow sqrt sign tanh round
    where masked_fill eq ne gt lt ge le isclose isfinite isnan isinf invert
""")
_NORMS = names("norm linalg_vector_norm")
_EXTREMES = names("max min amax amin any all")  # How often a number occurs does not matter here.
_REDUCTIONS = _NORMS | _EXTREMES | names("sum count_nonzero equal allclose dot")
_WEIGHT_REDUCTIONS = _REDUCTIONS | names("mean std var")  # They are over the ids that have rows.
_FILLS = names("normal uniform zero fill constant")

_REMEDIES = {
    "gradient": "List a processor instead: gp.MapGradient and gp.PrintGradient see the rows.",
    "read": (
        "For the matrix with its gradient, as in a tied output layer or a penalty, use "
        "layer.all_rows(). For some rows, call the layer on ids. To log a norm, detach() the "
        "weight."
    ),
    "set": (
        "Give the layer an initializer=, or call layer.table.upsert(ids, rows). Train it with "
        "gradpipe.torch.Optimizer. To average weights, use lerp_() or torch.optim.swa_utils; with "
        "max_rows, ttl or Redis, let the copy share the table with table=."
    ),
}


class Call:
    """One operation, with its arguments.

    Attributes:
        bare: Its name, without the marks of an operator or of a change in place.
    """

    def __init__(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> None:
        self.func = func
        self.name = name
        self.args = args
        self.kwargs = kwargs
        bare = name.strip("_")
        assigning = name.startswith("__i") and bare[1:] in _ELEMENTWISE
        trailing_mark = name.endswith("_") and not name.endswith("__")
        self.in_place = assigning or trailing_mark or name == "__setitem__"
        self.bare = bare[1:] if assigning else bare
        if name == "__float__":  # It makes a Python number, unlike the method ``float``.
            self.bare = name
        if self.bare == "linalg_norm" and len(args) == 1 and not kwargs:  # No matrix norm, then.
            self.bare = "norm"
        self.first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))

    @property
    def is_plain_norm(self) -> bool:
        """Whether it is the L2 norm of a whole tensor."""
        kwargs = self.kwargs
        order = self.args[1] if len(self.args) > 1 else kwargs.get("p", kwargs.get("ord"))
        whole = len(self.args) < 3 and kwargs.get("dim") is None and not kwargs.get("keepdim")
        return self.bare in _NORMS and whole and order in (2, "fro", None)


class Refusal(Exception):
    """Why an operation cannot give the stock result, and a remedy if the usual will not do."""

    def __init__(self, why: str = "its rows are not in the tensor", remedy: str = "") -> None:
        self.why = why
        self.remedy = remedy

    def explained(self, call: Call, values: Sequence[TableValue]) -> RuntimeError:
        """Make the error for the user. It is no TypeError, which an operator would swallow."""
        gradient = all(value.gradient for value in values)
        sets = call.in_place or call.name == "data"
        use = "set" if sets else "read"
        remedy = self.remedy or _REMEDIES["gradient" if gradient else use]
        if call.bare == "chunk":  # That is how FSDP begins.
            remedy += " Give FSDP ignored_params={layer.weight}."
        what = "gradient" if gradient else "weight"
        name = quirks.shaped_initializer() or call.name
        return RuntimeError(f"{name} cannot be used on a table's {what}: {self.why}. {remedy}")


def check_initializer() -> None:
    """Refuse to go on inside a function of ``nn.init`` that computes with the weight's shape."""
    if quirks.shaped_initializer():
        raise Refusal(
            "it needs a matrix, and a table has no fixed number of rows",
            "Give the layer an initializer=, such as gp.init.TruncatedNormal(0.02) or "
            "'glorot_uniform', or use nn.init.normal_, uniform_ or constant_.",
        )


def _check_readable(values: Sequence[TableValue]) -> None:
    if any(value.rows is None and value.store.local is None for value in values):
        raise Refusal("its rows are on a server, where other workers change them")
    if len({value.store.dim for value in values}) > 1:
        raise Refusal("the tables have different widths")


def copy_of(value: TableValue, dtype: torch.dtype | None) -> TableValue:
    """Copy a value, and round it to a type if one is given."""
    _check_readable([value])
    copy = value.copy()
    assert copy.rows is not None
    if dtype is not None:
        copy.rows = copy.rows._replace(values=copy.rows.values.to(dtype).float())
    return copy


def run(call: Call, needs_a_derivative: bool) -> Any:
    """Do an operation whose arguments have a `TableValue` in the place of each table's tensor."""
    leaves = tree_leaves((call.args, call.kwargs))
    values = [leaf for leaf in leaves if isinstance(leaf, TableValue)]
    target = call.first if isinstance(call.first, TableValue) else None
    check_initializer()
    if call.in_place and target is None:
        raise Refusal
    if call.in_place and target is not None and target.rows is None and call.bare in _FILLS:
        return _set_first_values(call, target)
    if needs_a_derivative:
        raise Refusal("no gradient could flow from the result to its rows")
    _check_readable(values)
    if target is not None and target.gradient and call.name == "zero_":
        return target.clear()
    if target is not None and _is_scaling(call, target):
        scaled = target if call.in_place else target.copy()
        scaled.factor *= float(call.args[1]) ** _POWERS[call.bare]
        return scaled
    for value in values:
        value.make_whole()
    if target is not None and call.name == "copy_":
        return _write(target, _to_copy(target, call.args[1]))
    if not all(_is_number(leaf) for leaf in leaves if isinstance(leaf, Tensor)):
        raise Refusal
    if call.bare not in _ELEMENTWISE:
        return _reduced(call, values)
    result = _elementwise(call, values)
    return _write(target, result) if call.in_place and target is not None else result


def _is_number(operand: object) -> bool:
    if isinstance(operand, Tensor):
        return operand.shape in ((), (1,))
    return isinstance(operand, int | float)


def _is_scaling(call: Call, target: TableValue) -> bool:
    """Say whether a gradient is multiplied by a number, which can wait until the update."""
    by_a_number = len(call.args) == 2 and _is_number(call.args[1]) and not call.kwargs
    if not (call.bare in _POWERS and by_a_number and target.gradient):
        return False
    assert target.rows is not None
    defined = _POWERS[call.bare] > 0 or float(call.args[1]) != 0
    return defined and target.rows.values.is_floating_point()


def _set_first_values(call: Call, weight: TableValue) -> None:
    """Let a table that has no rows yet take a distribution, or a number, for its first values."""
    store = weight.store
    if not isinstance(store, LocalStore) or callable(store.options.initializer):
        raise Refusal("its first values are a server's or a function's")
    if not store.local.is_untouched:
        raise Refusal(
            "it has rows already",
            "Call layer.reset_parameters() first, which empties it, or give it an initializer=.",
        )
    given = [*call.args[1:], None, None]
    kwargs = call.kwargs

    def argument(place: int, default: float, *keywords: str) -> float:
        named = [kwargs[keyword] for keyword in keywords if keyword in kwargs]
        return float(next(x for x in (given[place], *named, default) if x is not None))

    initializer: float | init.Normal | init.Uniform
    if call.bare == "normal":
        initializer = init.Normal(argument(1, 1, "std"), argument(0, 0, "mean"))
    elif call.bare == "uniform":
        initializer = init.Uniform(argument(0, 0, "a", "from"), argument(1, 1, "b", "to"))
    else:
        initializer = argument(0, 0, "val", "value")
    store.set_initializer(initializer)


def _to_copy(target: TableValue, source: object) -> TableValue:
    """Return what ``target.copy_(source)`` writes."""
    if isinstance(source, TableValue):
        # A table takes the source's values for its other ids too.
        values = [source] if target.rows is not None else [source, target]
        aligned = _aligned(values)
        return dataclasses.replace(
            unaligned([source], aligned.keys, aligned.matrices[0], linear=True),
            store=source.store if source.store.space.kind else target.store,
        )
    return value_of_matrix(target, source)


def value_of_matrix(target: TableValue, matrix: object) -> TableValue:
    """Take a stock weight or gradient, whose ids are its rows' numbers, for the target's table."""
    store = target.store
    if not isinstance(matrix, Tensor) or matrix.shape[1:] != (store.dim,) or not len(matrix):
        raise Refusal("the other tensor is not a matrix with a row for each id")
    if store.space.has_strings:
        raise Refusal("its ids are strings, and a matrix has numbers")
    if target.rows is None and store.local is not None:
        keys = store.keys()
        if len(keys) and not 0 <= keys.min() <= keys.max() < len(matrix):
            raise Refusal("it has ids for which the matrix has no row")
    rows = KeyedRows.of_matrix(matrix, 0.0 if target.gradient else 1.0)
    if target.gradient:
        store.space.accept(rows.keys, fix_kind=True)
    return TableValue(store, rows, target.gradient, made_from=Sources(gradient=target.gradient))


def _write(target: TableValue, source: TableValue) -> None:
    if why := target.why_not_write(source):
        raise Refusal(why)
    target.write(source)


def _aligned(values: Sequence[TableValue]) -> Aligned:
    aligned = align(values)
    if aligned is None:
        raise Refusal("an operand has no value for some of the others' ids")
    return aligned


def _on_matrices(call: Call, matrices: Sequence[Tensor]) -> Any:
    """Run the stock operation on the host, with the matrices in the places of its values."""
    remaining = iter(matrices)
    args, kwargs = tree_map_only(Tensor, Tensor.cpu, (call.args, call.kwargs))
    args, kwargs = tree_map_only(TableValue, lambda _: next(remaining), (args, kwargs))
    return call.func(*args, **kwargs)


def _elementwise(call: Call, values: Sequence[TableValue]) -> TableValue:
    keys, matrices = _aligned(values)
    matrix = _on_matrices(call, matrices)
    if not isinstance(matrix, Tensor):
        raise Refusal
    result = unaligned(values, keys, matrix, call.bare in _LINEAR)
    assert result.rows is not None
    if result.gradient and result.rows.base and matrix.dtype != torch.bool:
        raise Refusal("every id would have a gradient, and not only those of the batch")
    return result


def _reduced(call: Call, values: Sequence[TableValue]) -> Tensor | bool:
    """Do an operation that turns whole tensors into one number, such as a norm or a sum."""
    gradients = all(value.gradient for value in values)
    if call.bare not in (_REDUCTIONS if gradients else _WEIGHT_REDUCTIONS):
        raise Refusal
    if _has_axis(call):
        raise Refusal("it can be reduced only as a whole")
    if gradients and call.is_plain_norm and not _has_rest(values[0]):
        return torch.tensor(values[0].norm, dtype=torch.float32, device="cpu")
    if Sources.of_all(values).one_shard:
        raise Refusal("other ranks hold some of its rows")
    keys, matrices = _aligned(values)
    rest = 0  # One row can stand for all that have no gradient.
    if gradients and _has_other_rows(values[0], keys):
        if any(map(_has_rest, values)) and call.bare not in _EXTREMES:
            raise Refusal("it would count the rows that have no gradient")
        rest = 1
    result = _on_matrices(call, [matrix[: len(keys) + rest].reshape(-1) for matrix in matrices])
    if not (isinstance(result, bool) or (isinstance(result, Tensor) and not result.dim())):
        raise Refusal("it can be reduced only as a whole")
    return result


def _has_axis(call: Call) -> bool:
    named = call.kwargs.get("dim"), call.kwargs.get("axis")
    given = [*call.args[2 if call.bare in _NORMS else 1 :], *named]
    return any(isinstance(x, int | tuple | list) and not isinstance(x, bool) for x in given)


def _has_rest(gradient: TableValue) -> bool:
    """Say whether the ids outside a gradient's rows count as anything but zero."""
    return gradient.rows is not None and bool(gradient.rows.base)


def _has_other_rows(gradient: TableValue, keys: Any) -> bool:
    """Say whether the table may have rows that are not among these keys."""
    store = gradient.store
    if not len(keys) or store.local is None or is_split(store):
        return True
    return int(store.get(keys)[0].present.sum()) < store.count()
