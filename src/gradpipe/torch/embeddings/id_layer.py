"""What all of PyTorch's live layers share: the one layer behind them, and what they refuse."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from gradpipe.common import tracing
from gradpipe.layers.layer import FieldSchema, Layer, LayerInput, Output
from gradpipe.layers.schema import settings_of
from gradpipe.saving.schema import Schema
from gradpipe.tables.base_table import check_setting, no_such_setting
from gradpipe.torch import quirks
from gradpipe.torch.older import is_exporting
from gradpipe.torch.weights.anchor import TableParameter
from gradpipe.torch.weights.anchors import Anchors

from . import compiled
from .lookup import LiveSource
from .ops import OPS

_STOCK_SETTINGS = (
    "num_embeddings",
    "padding_idx",
    "norm_type",
    "scale_grad_by_freq",
    "sparse",
    "mode",
)
_TRACED_TYPES = "Proxy", "Attribute", "FakeTensor", "FunctionalTensor"


class Wiring(NamedTuple):
    """A layer with its source. They serve for as long as the modules have these ``settings``."""

    settings: object
    layer: Layer
    source: LiveSource

    def look_up(self, given: LayerInput) -> Any:
        return self.layer.look_up(given, self.source, OPS)


def anchor_of(layer: nn.Module) -> TableParameter:
    anchor = layer._parameters.get("weight")
    if not isinstance(anchor, TableParameter):
        raise weight_was_replaced(layer)
    return anchor


def weight_was_replaced(layer: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"The weight of a {type(layer).__name__} was replaced, which cuts it off from its table. "
        "To set rows, use layer.table.upsert(). Leave the layer out of parametrizations, pruning "
        "and functional_call, and give FSDP ignored_params={layer.weight}."
    )


_OPTIONS_OF = operator.attrgetter("padding_id", "max_norm", "combiner", "training")
_PARAMETERS_OF = operator.attrgetter("_parameters")


def _settings_of(fields: Sequence[Any]) -> tuple[list[object], list[int]]:
    """List all that a user can change in the fields' modules. Every call asks, so C loops."""
    parameters = itertools.chain.from_iterable(map(dict.values, map(_PARAMETERS_OF, fields)))
    return list(map(_OPTIONS_OF, fields)), list(map(id, parameters))


def field_schema(name: str, field: Any, kind: str | None = None) -> FieldSchema:
    has_default_row = field._parameters.get("default_row") is not None
    return FieldSchema(
        name,
        field.dim,
        field.combiner,
        field.skipped_id,
        field.max_norm,
        has_default_row,
        kind,
        field.separator,
        field.max_len,
    )


def schema_with_kind(name: str, field: Any) -> FieldSchema:
    return field_schema(name, field, anchor_of(field).store.options.kind)


def cannot_trace(layer: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"A {type(layer).__name__} reads its table through Python, so a traced, scripted or "
        "exported model would ignore its ids. Give that tool gradpipe.torch.to_static(model)."
    )


def expect_graph_break() -> None:
    if torch.compiler.is_dynamo_compiling():
        quirks.spare_guards_on_lists()


def _is_recording() -> bool:
    return bool(torch._C._get_tracing_state()) or is_exporting()


tracing.checks.append(_is_recording)


class IdLayer(nn.Module):
    _wiring: Wiring | None = None
    _no_settings: tuple[str, ...] = _STOCK_SETTINGS

    def __init__(self) -> None:
        super().__init__()
        self._graph_key = compiled.register(self)

    def saved_schema(self) -> Schema:
        """Describe the layer's fields by name. A layer of one table has one, called ``""``.

        :meta private:
        """
        return {"": settings_of(field_schema("", self))}

    def _fields(self) -> tuple[Sequence[str], Sequence[Any], Output]:
        """Give the fields' names, the modules that hold their tables, and the form of output."""
        return [type(self).__name__], [self], "concat"

    def _wired(self, given: object) -> Wiring:
        """Get ready for a call with ``given``."""
        if _is_recording() or type(given).__name__ in _TRACED_TYPES:
            raise cannot_trace(self)
        return self.wiring()

    def wiring(self) -> Wiring:
        """:meta private:"""
        names, fields, output = self._fields()
        settings = output, _settings_of(fields)
        if self._wiring is None or self._wiring.settings != settings:
            default_rows = [field._parameters.get("default_row") for field in fields]
            schemas = [schema_with_kind(*pair) for pair in zip(names, fields, strict=True)]
            anchors = Anchors([anchor_of(field) for field in fields], [f.max_norm for f in fields])
            source = LiveSource(anchors, default_rows, [field.training for field in fields])
            self._wiring = Wiring(settings, Layer(schemas, output), source)
        return self._wiring

    def _is_for_graph(self, ids: object, *others: object) -> bool:
        """Say whether a graph is being made that can hold this call. Any other breaks it."""
        if not torch.compiler.is_compiling():
            return False
        if compiled.takes(self._graph_key, ids, *others):
            return True
        expect_graph_break()
        return False

    def _look_up_in_graph(self, given: LayerInput) -> Any:
        names, fields, output = self._fields()
        schemas = [field_schema(name, field) for name, field in zip(names, fields, strict=True)]
        source = compiled.CompiledSource(self._graph_key, fields)
        return Layer(schemas, output).look_up(given, source, OPS)

    def __prepare_scriptable__(self) -> None:
        raise cannot_trace(self)

    def _replicate_for_data_parallel(self) -> Self:
        raise RuntimeError(
            f"nn.DataParallel cannot copy a {type(self).__name__}'s table to other devices. Run a "
            "process for each device and list gp.AllReduce(), or keep the layer outside of it."
        )

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        return {name: state[name] for name in state if name not in ("_wiring", "_graph_key")}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._graph_key = compiled.register(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(value, Tensor | nn.Module):
            check_setting(self, name, self._no_settings)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "embedding_dim":
                return self.dim
            if name in _STOCK_SETTINGS:
                raise no_such_setting(self, name) from None
            raise
