"""Everything between ``backward()`` and the weight update, for PyTorch, Keras and JAX.

This module holds what all frameworks share, and imports none. The optimizers and layers are
in `gradpipe.torch`, `gradpipe.tensorflow`, ``gradpipe.keras`` and `gradpipe.jax`.
"""

from . import init, rules
from .common.config import register
from .common.thread_count import set_num_threads
from .engine.options import OnDisk
from .engine.snapshots.chunks import ChangedIds
from .layers.fields import Field
from .pipeline.backend import Ops
from .pipeline.context import Context, Sample
from .pipeline.gradients import Gradients
from .pipeline.health import Health, ParameterHealth
from .pipeline.ledger import Step
from .pipeline.processor import GradientProcessor
from .pipeline.standalone import process
from .processors.accumulate import Accumulate
from .processors.allreduce import AllReduce
from .processors.checks import CheckGradient, FilterNoneGrad, RequireGradients, SkipNonFinite
from .processors.clipping import AdaptiveClip, AutoClip, GlobalNormClip, NormClip, ValueClip
from .processors.monitoring import PrintGradient, SummaryGradient
from .processors.selection import Freeze, MapGradient, ScaleGradient, TrainOnly
from .saving.loader.warm_start import WarmStart
from .saving.older.moved import register_earlier_paths as _register_earlier_paths
from .tables.redis_table import RedisTable
from .tables.table import Stats, Table

_register_earlier_paths()

__version__ = "0.2.0"

__all__ = [
    "Accumulate",
    "AdaptiveClip",
    "AllReduce",
    "AutoClip",
    "ChangedIds",
    "CheckGradient",
    "Context",
    "Field",
    "FilterNoneGrad",
    "Freeze",
    "GlobalNormClip",
    "GradientProcessor",
    "Gradients",
    "Health",
    "MapGradient",
    "NormClip",
    "OnDisk",
    "Ops",
    "ParameterHealth",
    "PrintGradient",
    "RedisTable",
    "RequireGradients",
    "Sample",
    "ScaleGradient",
    "SkipNonFinite",
    "Stats",
    "Step",
    "SummaryGradient",
    "Table",
    "TrainOnly",
    "ValueClip",
    "WarmStart",
    "init",
    "process",
    "register",
    "rules",
    "set_num_threads",
]
