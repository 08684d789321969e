"""What all of PyTorch's live layers share: the one layer behind them, and what they refuse."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from gradpipe.layers.layer import FieldSchema, Layer, LayerInput, Output
from gradpipe.layers.schema import settings_of
from gradpipe.saving.schema import Schema
from gradpipe.tables.base_table import check_setting, no_such_setting
from gradpipe.torch.older import is_exporting
from gradpipe.torch.weights.anchor import TableParameter
from gradpipe.torch.weights.anchors import Anchors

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


def field_schema(name: str, field: Any) -> FieldSchema:
    has_default_row = field._parameters.get("default_row") is not None
    return FieldSchema(
        name,
        field.dim,
        field.combiner,
        field.padding_id,
        field.max_norm,
        has_default_row,
        anchor_of(field).store.options.kind,
        field.separator,
        field.max_len,
    )


class IdLayer(nn.Module):
    _wiring: Wiring | None = None
    _no_settings: tuple[str, ...] = _STOCK_SETTINGS

    def saved_schema(self) -> Schema:
        """Describe the layer's fields by name. A layer of one table has one, called ``""``.

        :meta private:
        """
        return {"": settings_of(field_schema("", self))}

    def _wired(
        self, given: object, names: Sequence[str], fields: Sequence[Any], output: Output
    ) -> Wiring:
        """Get ready for a call with ``given``. ``fields`` are the modules that hold the tables."""
        if torch._C._get_tracing_state() or is_exporting() or type(given).__name__ in _TRACED_TYPES:
            raise self._cannot_trace()
        settings = output, _settings_of(fields)
        if self._wiring is None or self._wiring.settings != settings:
            default_rows = [field._parameters.get("default_row") for field in fields]
            schemas = [field_schema(*pair) for pair in zip(names, fields, strict=True)]
            anchors = Anchors([anchor_of(field) for field in fields], [f.max_norm for f in fields])
            source = LiveSource(anchors, default_rows, [field.training for field in fields])
            self._wiring = Wiring(settings, Layer(schemas, output), source)
        return self._wiring

    def _cannot_trace(self) -> RuntimeError:
        return RuntimeError(
            f"A {type(self).__name__} reads its table through Python, so a traced, scripted or "
            "exported model would ignore its ids. Give that tool gradpipe.torch.to_static(model)."
        )

    def __prepare_scriptable__(self) -> None:
        raise self._cannot_trace()

    def _replicate_for_data_parallel(self) -> Self:
        raise RuntimeError(
            f"nn.DataParallel cannot copy a {type(self).__name__}'s table to other devices. Run a "
            "process for each device and list gp.AllReduce(), or keep the layer outside of it."
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_wiring"}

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
