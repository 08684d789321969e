"""Where to find the classes that pickles of earlier releases name by their earlier paths.

``torch.save(model)`` records the module of every object. Each earlier module is registered as a
stand-in, which imports a class's present module only when a pickle asks for that class.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

_THIS_MODULE = "saving.older.moved"

# The earlier module, the present one, and the names that went from the first to the second.
_MOVES = [
    ("fields", "layers.fields", "Field"),
    ("redis_table", "tables.redis_table", "RedisTable"),
    ("stores.local", "tables.stores.local", "LocalStore"),
    ("stores.options", "engine.options", "OnDisk Options"),
    ("stores.redis", "tables.stores.redis.store", "RedisStore _reopen"),
    ("table", "tables.table", "Stats Table"),
    ("table.local", "tables.stores.local", "LocalStore"),
    ("table.options", "engine.options", "Options"),
    ("table.redis", "tables.redis_table", "RedisTable"),
    ("table.redis", "tables.stores.redis.store", "RedisStore"),
    ("table.table", "tables.table", "Stats Table"),
    ("update.formulas", "optim.formulas", "Formula"),
    ("update.slots", "optim.slots", "Slot"),
    ("pipeline.accumulate", "processors.accumulate", "Accumulate"),
    ("pipeline.allreduce", "processors.allreduce", "AllReduce"),
    ("pipeline.allreduce", _THIS_MODULE, "ShardExchange"),
    ("pipeline.checks", "processors.checks", "CheckGradient SkipNonFinite"),
    ("pipeline.checks", "processors.checks", "FilterNoneGrad RequireGradients"),
    ("pipeline.clipping", "processors.clipping", "AdaptiveClip AutoClip"),
    ("pipeline.clipping", "processors.clipping", "GlobalNormClip NormClip ValueClip"),
    ("pipeline.events", _THIS_MODULE, "EventFile"),
    ("pipeline.monitoring", "processors.monitoring", "PrintGradient SummaryGradient"),
    ("pipeline.plan", _THIS_MODULE, "OverflowGate Stage _WeightGate"),
    ("pipeline.selection", "processors.selection", "Freeze MapGradient ScaleGradient TrainOnly"),
    ("torch.anchor", "torch.weights.anchor", "TableParameter"),
    ("torch.backend", "pipeline.memory", "DictMemory"),
    ("torch.features", "torch.embeddings.features", "DynamicEmbeddingCollection DynamicFeatures"),
    ("torch.layers", "torch.embeddings.features", "DynamicEmbeddingCollection"),
    ("torch.layers", "torch.embeddings.layers", "DynamicEmbedding DynamicEmbeddingBag"),
    ("torch.model", "torch.training.model", "SyncWatch"),
    ("torch.optimizer", "torch.training.optimizer", "Optimizer"),
    ("torch.sparse_adam", "torch.training.sparse_adam", "SparseAdam"),
    ("torch.static", "torch.export.static", "_Delegate"),
    ("torch.static_layers", "torch.export.static_layers", "StaticEmbedding StaticEmbeddingBag"),
    ("torch.static_layers", "torch.export.static_layers", "StaticEmbeddingCollection"),
    ("torch.static_layers", "torch.export.static_layers", "StaticFeatures"),
    ("torch.static_rows", "torch.export.static_rows", "StaticRows"),
    ("tensorflow.anchor", "tensorflow.weights.anchor", "_stamp"),
    ("tensorflow.features", "tensorflow", "DynamicEmbeddingCollection DynamicFeatures"),
    ("tensorflow.layers", "tensorflow", "DynamicEmbedding DynamicEmbeddingBag"),
    ("tensorflow.layers", "tensorflow", "DynamicEmbeddingCollection"),
    ("tensorflow.optimizer", "tensorflow", "Optimizer"),
    ("tensorflow.sparse_adam", "tensorflow", "SparseAdam"),
]


class _Unused:
    """Stands for what was saved with an optimizer, and is now made afresh after loading."""

    def __new__(cls, *_: object) -> _Unused:
        return super().__new__(cls)


EventFile = OverflowGate = ShardExchange = Stage = _WeightGate = _Unused


class _EarlierModule(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.present_modules: dict[str, str] = {}

    def __getattr__(self, name: str) -> object:
        if name not in self.present_modules:
            raise AttributeError(name)
        return getattr(importlib.import_module(self.present_modules[name]), name)


def register_earlier_paths() -> None:
    """Make every earlier module importable."""
    modules: dict[str, _EarlierModule] = {}
    for earlier, present, names in _MOVES:
        path = f"gradpipe.{earlier}"
        module = modules.setdefault(path, _EarlierModule(path))
        for name in names.split():
            module.present_modules[name] = f"gradpipe.{present}"
    sys.modules.update(modules)
