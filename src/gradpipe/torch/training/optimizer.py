"""The PyTorch optimizer wrapper."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn, optim

from gradpipe.common import checks
from gradpipe.common.saved import decode_json, encode_json, reading
from gradpipe.common.signals import held
from gradpipe.pipeline.backend import Workers
from gradpipe.pipeline.entries import TableGradients, apply_factors
from gradpipe.pipeline.gradients import ALONE, Gradients
from gradpipe.pipeline.health import Health
from gradpipe.pipeline.ledger import Step
from gradpipe.pipeline.memory import DictMemory
from gradpipe.pipeline.pipeline import Pipeline
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.reduction import MicroBatch
from gradpipe.pipeline.runner import Run
from gradpipe.pipeline.stages import ShardExchange, check_processors
from gradpipe.torch import quirks
from gradpipe.torch.distributed import ddp
from gradpipe.torch.distributed.sharded import follow_group
from gradpipe.torch.distributed.workers import TorchWorkers, ranks_of
from gradpipe.torch.embeddings import max_norm
from gradpipe.torch.saving.entries import Parts, Provenance
from gradpipe.torch.weights.anchor import WRAPPERS

from . import layout, optimizer_state
from .backend import OPS, several_ranks
from .model import SyncWatch
from .optimizer_state import KEY, LAYOUT, TABLE_STEPS
from .parameters import Parameters
from .table_steps import tables_of
from .updater import Updater
from .weight_updater import expose
from .wrapping import Wrapper

_SHARD_EXCHANGE = ShardExchange()


class Optimizer(Wrapper):
    """Runs gradient processors before any PyTorch optimizer, and lets it train tables.

    Args:
        optimizer: The optimizer to wrap. ``param_groups``, ``state`` and all else that it offers
            are passed on.
        processors: They run in this order, on dense, sparse and table gradients together.
        model: The module whose ``named_parameters()`` names the parameters.
        process_group: The workers for `AllReduce` and for a `ShardedTable`; by default, all of
            ``torch.distributed``.

    Example:
        >>> model = gt.DynamicEmbedding(2, initializer=0.0)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=1.0)
        >>> optimizer = gt.Optimizer(sgd, [gp.GlobalNormClip(2.5)], model=model)
        >>> (model(["ann"]) * torch.tensor([3.0, 4.0])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.zero_grad()
        >>> optimizer.last_step.global_norm, model(["ann"]).tolist()
        (5.0, [[-1.5, -2.0]])
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        processors: Iterable[GradientProcessor] = (),
        *,
        model: nn.Module,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(optimizer, optim.Optimizer) or isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer that is "
                "not wrapped yet, such as torch.optim.Adam(model.parameters())."
            )
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Pass the torch.nn.Module itself.")
        self._memory = DictMemory()
        self._pipeline = Pipeline(processors, self._memory)
        self._watch = SyncWatch()
        self._group = process_group
        self._aligned = False  # Whether all ranks have been given the first one's weights.
        self.__setstate__({"inner_optimizer": optimizer, "_model": model})
        self._bind()
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                module.register_forward_pre_hook(self._watch)

    _model: nn.Module

    def __getstate__(self) -> dict[str, Any]:
        self._pipeline.ledger.count_waiting_clips()  # Before the memory is copied.
        kept = ("inner_optimizer", "_model", "_memory", "_pipeline", "_watch", "_group", "_aligned")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._updater = Updater(self.inner_optimizer)
        self._parameters: Parameters | None = None
        self._peers: TorchWorkers | None = None
        self._owner = _GradientOwner(self)
        closure = inspect.signature(self.inner_optimizer.step).parameters.get("closure")
        # L-BFGS cannot do without a closure, which it calls several times in a step.
        self._reevaluates = closure is not None and closure.default is closure.empty
        WRAPPERS.add(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        parameters = self._parameters
        is_stock = type(self.inner_optimizer).zero_grad is optim.Optimizer.zero_grad
        if not (set_to_none and is_stock and parameters and parameters.match(self.param_groups)):
            self.inner_optimizer.zero_grad(set_to_none)
            return
        parameters.clear_stock()
        if parameters.clear_tables() and self._pipeline.string_tables():
            self._new_run(parameters).forget_strings()

    def _switch(self, mode: str, *arguments: object) -> object:
        with held:
            parameters = self._follow_parameters()
            groups = parameters.groups_in(self.inner_optimizer)
            with torch.no_grad():
                for table in parameters.tables:
                    self._updater.tables.switch_mode(table, groups[table.index], mode, arguments)
            return super()._switch(mode, *arguments)

    def __repr__(self) -> str:
        return f"Optimizer({self.inner_optimizer!r}, {self.processors!r})"

    # The pipeline's

    @property
    def processors(self) -> list[GradientProcessor]:
        """The processors, in order. The list may be changed between updates."""
        return self._pipeline.processors

    @processors.setter
    def processors(self, processors: Iterable[GradientProcessor]) -> None:
        self._pipeline.processors = check_processors(processors)

    @property
    def updates(self) -> int:
        """How many updates have been applied."""
        return self._pipeline.ledger.updates

    @property
    def last_step(self) -> Step:
        """What the last `step` or `flush` did."""
        return self._pipeline.ledger.last_step

    def health(self) -> Health:
        """Each parameter's gradient size, clips and skips, with what looks wrong."""
        self._follow_parameters()
        return self._pipeline.health()

    def _follow_parameters(self) -> Parameters:
        """Return the parameters, after following any change to them or to the processors."""
        if self._parameters is None or not self._parameters.match(self.param_groups):
            parameters = Parameters(self.param_groups, self._model)
            self._take_on_tables(parameters)
            self._implicit = _SHARD_EXCHANGE if _needs_shard_exchange(parameters) else None
            self._parameters = parameters
        self._pipeline.bind(self._parameters.all, self._parameters.names, self._implicit)
        return self._parameters

    def _take_on_tables(self, parameters: Parameters) -> None:
        """Check that the wrapped optimizer can train the tables, and tell them who steps them."""
        groups = parameters.groups_in(self.inner_optimizer)
        for table in parameters.tables:
            self._updater.tables.check(table, groups[table.index])
            follow_group(table, self._group)
            table.native.under_ddp |= id(table.native) in parameters.view.under_ddp
            table.native.owner = weakref.ref(self._owner)
        self._updater.tables.steps.follow(self.inner_optimizer)

    def _bind(self) -> Parameters:
        """Follow changes to the parameters, the processors and ``torch.distributed``."""
        parameters = self._follow_parameters()
        reduces = "reduce" in self._pipeline.roles
        self._workers: Workers = ALONE
        if (self._implicit or reduces) and several_ranks():
            self._workers = self._connect()
            if reduces and not self._aligned:
                self._workers.align(self._model, parameters.all)
                self._aligned = True
        return parameters

    def _connect(self) -> TorchWorkers:
        self._peers = self._peers or TorchWorkers(self._group)
        return self._peers

    def _check_ranks(self, parameters: Parameters, weight: float) -> None:
        """Refuse what would let the ranks drift apart."""
        peers = self._connect()
        pipeline = self._pipeline
        if peers.size > 1 and "reduce" not in pipeline.roles:
            for table in parameters.tables:
                if table.table.replicated and table.native.requires_grad:
                    raise RuntimeError(
                        f"Each rank has its own copy of the table {table.name}, and nothing "
                        "combines their gradients (DDP cannot), so the copies would drift apart. "
                        "List gp.AllReduce() among the processors."
                    )
        if not parameters.view.under_ddp:
            return
        if not self._watch.synced:
            raise RuntimeError(
                "step() follows a pass under DDP's no_sync(), whose gradients were never combined. "
                "Drop no_sync(), or drop DDP and list gp.AllReduce() after gp.Accumulate()."
            )
        if pipeline.roles & {"window", "reduce"}:
            weights = peers.agree(np.array([weight], np.float64).view(np.int64))
            if (weights != weights[0]).any():
                raise ValueError(
                    "The ranks gave different weights, but DDP has already averaged their "
                    "gradients equally. Drop DDP: gp.AllReduce() honours weight."
                )

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None, *, weight: float = 1) -> Any:
        """Run the processors, and update unless one of them holds or skips the step.

        ``weight`` is the number of examples or tokens that the gradients' mean loss is over.
        """
        step = Optimizer._step
        if self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks:
            step = optim.Optimizer.profile_hook_step(step)
        try:
            return step(self, closure, weight=weight)
        except BaseException:
            self._forget_loss_scaling()
            raise

    # Otherwise PyTorch wraps it in a profiler range, which costs a twentieth of a small step.
    step.hooked = True

    def _step(self, closure: Callable[[], Any] | None, *, weight: Any) -> Any:
        weight = weight.item() if isinstance(weight, Tensor | np.ndarray) else weight
        checks.number("weight", weight, 0)
        if self.param_groups[0].get("lr") == 0 and quirks.distributed_checkpoint_is_calling():
            self._follow_parameters().clear_tables()
            return self.inner_optimizer.step()  # It only wants the state made. This is no update.
        parameters = self._bind()
        if self._reevaluates and (closure is None or self._pipeline.roles & {"window", "reduce"}):
            raise ValueError(
                f"{type(self.inner_optimizer).__name__} evaluates the loss itself. Pass a closure, "
                "and list neither Accumulate nor AllReduce."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if several_ranks():
            self._check_ranks(parameters, weight)
        arguments: tuple[object, ...] = ()
        if self._reevaluates and closure is not None:
            arguments = (self._processing_closure(parameters, closure, loss),)
        with held:
            if weight and self._has_nothing_to_do(parameters):
                self.inner_optimizer.step()
                self._pipeline.ledger.note_update(None, [], 0, OPS)
                return loss
            with torch.set_grad_enabled(False):
                self._process(parameters, float(weight), arguments)
            if "window" in self._pipeline.roles:  # It has a copy, so none can count twice.
                parameters.clear_tables()
                parameters.clear_stock()
                self._new_run(parameters).forget_strings()
        return loss

    def _has_nothing_to_do(self, parameters: Parameters) -> bool:
        """Say whether the wrapped optimizer can take this step as it is."""
        busy = (
            parameters.tables
            or self.processors
            or self._reevaluates
            or parameters.view.meant_sparse
        )
        return not (busy or self._loss_scaling()) and parameters.are_all_dense()

    def _process(
        self, parameters: Parameters, weight: float, arguments: tuple[object, ...]
    ) -> None:
        """Collect the gradients, undo any loss scale, and run the pipeline to its end."""
        run = self._new_run(parameters, *arguments)
        grads = parameters.gradients(self._workers, run.state.warn_once)
        overflow = None
        if scaling := self._loss_scaling():
            grads = grads if scaling.factor == 1 else grads.scaled(scaling.factor)
            overflow = _sparse_ones_overflow(grads) or scaling.overflow
            if parameters.tables and self._workers.size > 1:
                overflow = ddp.share_overflow(parameters.anchors, self._connect(), overflow)
        run.step([MicroBatch(grads, weight)], overflow, forget_strings=False)

    def flush(self) -> None:
        """Apply a partly filled accumulation window. All workers call it together."""
        parameters = self._bind()
        with held, torch.no_grad():
            self._new_run(parameters).flush()

    def _new_run(self, parameters: Parameters, *arguments: object) -> Run:
        """Make a step of the pipeline. ``arguments`` are for the wrapped optimizer's ``step``."""

        def apply(grads: Gradients) -> None:
            self._updater.apply(grads.parts, parameters, arguments)

        return Run(self._pipeline, OPS, self._workers, apply)

    def _processing_closure(
        self, parameters: Parameters, closure: Callable[[], object], first_loss: object
    ) -> Callable[[], object]:
        """Make a closure for L-BFGS, whose later evaluations also go through the processors."""
        unused_losses = [first_loss]

        def show(grads: Gradients) -> None:
            entries = [entry for entry in grads.entries() if entry.parameter.store is None]
            apply_factors(entries, OPS)
            parameters.clear_tables()
            expose(entries, parameters.stock)

        def evaluate() -> object:
            if unused_losses:
                return unused_losses.pop()
            loss = closure()
            updates = self.updates
            run = Run(self._pipeline, OPS, ALONE, show)
            with torch.no_grad():
                run.step([MicroBatch(parameters.gradients(ALONE, run.state.warn_once), 1.0)])
            self._memory.write("updates", np.int64(updates))  # All of this is one update.
            if not self.last_step.applied:
                raise FloatingPointError(
                    f"A processor skipped ({self.last_step.reason}) in the middle of a step of "
                    f"{type(self.inner_optimizer).__name__}, which cannot be undone. Lower lr."
                )
            return loss

        return evaluate

    # Saving

    def _rank(self) -> Workers:
        """Return this process's place among the ranks, even if no step combines theirs."""
        return self._connect() if several_ranks() else ALONE

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, and the processors' under ``"gradpipe"``.

        Tables' rows and their optimizer state are in the model's ``state_dict``.
        """
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        parameters = self._follow_parameters()
        entry = self._processors_entry(parameters)
        state = {**self.inner_optimizer.state_dict(), KEY: entry}
        if quirks.distributed_checkpoint_is_calling():
            self.param_groups[0].setdefault(KEY, None)  # It loads only the keys that it finds here.
            on_device = entry.to(self._device())
            state = optimizer_state.for_distributed_checkpoint(state, on_device, tables_of(self))
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state = post_hook(self, state) or state
        return state

    def _processors_entry(self, parameters: Parameters) -> Tensor:
        """Pack all that this wrapper saves beside the wrapped optimizer's state."""
        ranks = self._rank()
        pipeline = self._pipeline
        provenance = Provenance(weakref.ref(self), Optimizer._load_in_place)
        if isinstance(ranks, TorchWorkers):
            provenance.ranks = ranks_of(self._group)
            provenance.partial = pipeline.holding
        counts = self._updater.tables.steps.counts(self.inner_optimizer)
        values = {**pipeline.state(OPS, ranks), TABLE_STEPS: np.array(counts, np.int64)}
        values[LAYOUT] = encode_json(layout.layout_of(self.inner_optimizer, parameters.view.names))
        if pipeline.holding:
            values |= max_norm.noted_values(parameters)
        return Parts.of(optimizer_state.packed(values), provenance)

    def _device(self) -> torch.device:
        return next((p.device for g in self.param_groups for p in g["params"]), torch.device("cpu"))

    def _load_in_place(self, entry: Tensor, _: Provenance) -> None:
        self._load_processors(entry)

    def _saved_places(self, saved_layout: Any, inner: dict[str, Any] | None) -> Any:
        """Find each parameter in a state, or return None if that has no layout to tell by."""
        with reading("the optimizer's state"):
            if saved_layout is not None:
                names = self._follow_parameters().view.names
                present = layout.layout_of(self.inner_optimizer, names)
                return layout.saved_places(decode_json(saved_layout), present)
            if inner is not None:
                layout.check_settings(inner, self.inner_optimizer)
        return None

    def _load_processors(
        self, entry: object, inner: dict[str, Any] | None = None, by_place: bool = True
    ) -> None:
        """Load the processors' state, and the wrapped optimizer's if given: both, or neither."""
        values = optimizer_state.unpacked(entry, self._rank(), self._device())
        parameters = self._follow_parameters()
        counts = values.pop(TABLE_STEPS, None)
        places = self._saved_places(values.pop(LAYOUT, None), inner)
        limited_ids = max_norm.take_noted(values, len(parameters.tables))
        self._pipeline.check_saved(values, self._rank(), OPS)
        counts = optimizer_state.checked_counts(counts, len(parameters.tables))
        if places is not None:
            numbers = [table.index for table in parameters.tables]
            limited_ids = layout.in_present_order(limited_ids, numbers, places)
            counts = counts and layout.in_present_order(counts, numbers, places)
            # A state from torch.distributed.checkpoint has been matched by name already.
            if inner is not None and by_place:
                inner = layout.reordered(inner, places)
        with held:
            if inner is not None:
                self.inner_optimizer.load_state_dict(inner)
            if entry is not None:
                self._updater.tables.steps.resume(self.inner_optimizer, counts)
            max_norm.set_noted(parameters, limited_ids)
            self._memory.values = self._pipeline.load_host_state(values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gave, or the state of the wrapped optimizer alone."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        inner, entry = optimizer_state.split(state_dict, tables_of(self))
        self._load_processors(entry, inner, by_place=KEY in state_dict)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The group that it was given, for `Checkpoints`.

        :meta private:
        """
        return self._group

    @property
    def is_holding(self) -> bool:
        """Whether a window is partly filled, or was loaded so.

        :meta private:
        """
        self._follow_parameters()
        return self._pipeline.holding


def _needs_shard_exchange(parameters: Parameters) -> bool:
    """Say whether some tables' gradients must reach other ranks even with no `AllReduce` listed."""
    stores = [table.table for table in parameters.tables if not table.table.replicated]
    return any(store.peers is not None or parameters.view.under_ddp for store in stores)


def _sparse_ones_overflow(grads: Gradients) -> bool:
    """Check what a scaler cannot: tables' gradients, and sparse ones once their ids are summed."""
    sparse = [p for p in grads.parts if isinstance(p, TableGradients) or p.ids is not None]
    return not OPS.isfinite(grads.with_parts(sparse).global_norm())


class _GradientOwner:
    """Answers the questions of a wrapper's tables, without keeping the wrapper alive."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer: Optimizer = weakref.proxy(optimizer)

    def window_is_open(self) -> bool:
        return self._optimizer._pipeline.holding

    def ranks(self) -> TorchWorkers | None:
        return ranks_of(self._optimizer._group) if several_ranks() else None

    def combine_gradients(self) -> None:
        anchors = self._optimizer._follow_parameters().anchors
        trained = [anchor for anchor in anchors if anchor.requires_grad]
        ddp.combine_gradients(trained, ranks_of(self._optimizer._group))
