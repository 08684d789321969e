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
from gradpipe.common.callers import called_from
from gradpipe.common.signals import held
from gradpipe.pipeline.backend import Workers
from gradpipe.pipeline.entries import Entry, apply_factors
from gradpipe.pipeline.gradients import ALONE, Gradients, entries_of, parts_of, rebuilt
from gradpipe.pipeline.health import Health
from gradpipe.pipeline.ledger import Step
from gradpipe.pipeline.memory import DictMemory
from gradpipe.pipeline.pipeline import Pipeline
from gradpipe.pipeline.processor import GradientProcessor
from gradpipe.pipeline.runner import MicroBatch, Run
from gradpipe.pipeline.stages import ShardExchange, check_processors
from gradpipe.torch.distributed import ddp
from gradpipe.torch.distributed.sharded import follow_group
from gradpipe.torch.distributed.workers import TorchWorkers, ranks_of
from gradpipe.torch.embeddings import max_norm
from gradpipe.torch.saving.entries import Origin, Parts
from gradpipe.torch.weights.anchor import WRAPPERS

from . import optimizer_state
from .backend import OPS, several_ranks
from .model import SyncWatch
from .optimizer_state import KEY, TABLE_STEPS
from .parameters import Parameters
from .table_steps import tables_of
from .updater import Updater, expose
from .wrapping import Wrapper

_SHARD_EXCHANGE = ShardExchange()
_DISTRIBUTED_CHECKPOINT = "torch.distributed.checkpoint.state_dict"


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
        self._group, self._aligned = process_group, False
        self.__setstate__({"inner_optimizer": optimizer, "_model": model})
        self._bind()
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                module.register_forward_pre_hook(self._watch)

    _model: nn.Module

    def __getstate__(self) -> dict[str, Any]:
        self._pipeline.ledger.settle()  # Before the memory is copied.
        kept = ("inner_optimizer", "_model", "_memory", "_pipeline", "_watch", "_group", "_aligned")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._updater = Updater(self.inner_optimizer)
        self._known: Parameters | None = None
        self._peers: TorchWorkers | None = None
        self._owner = _GradientOwner(self)
        closure = inspect.signature(self.inner_optimizer.step).parameters.get("closure")
        self._reevaluates = closure is not None and closure.default is closure.empty
        WRAPPERS.add(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or type(self.inner_optimizer).zero_grad is not optim.Optimizer.zero_grad:
            self.inner_optimizer.zero_grad(set_to_none)
            return
        if self._known is None or not self._known.match(self.param_groups):
            self.inner_optimizer.zero_grad()
            return
        self._known.clear_stock()
        if self._known.clear_tables() and self._pipeline.string_tables():
            self._run(self._known).forget_strings()

    def _switch(self, mode: str, *arguments: object) -> object:
        with held:
            self._updater.switch_tables(self._follow_parameters(), mode, arguments)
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
        known, groups = self._known, self.param_groups
        if known is None or not known.match(groups):
            known = Parameters(groups, self._model)
            for parameter in known.tables:
                self._updater.check_table(parameter, groups[known.group_numbers[parameter.index]])
                follow_group(parameter, self._group)
                parameter.native.under_ddp |= id(parameter.native) in known.view.under_ddp
                parameter.native.owner = weakref.ref(self._owner)
            apart = [p.store for p in known.tables if p.store and not p.store.replicated]
            needed = any(store.peers is not None or known.view.under_ddp for store in apart)
            self._updater.table_steps.follow(self.inner_optimizer)
            self._known, self._implicit = known, _SHARD_EXCHANGE if needed else None
        self._pipeline.bind(known.all, known.names, self._implicit)
        return known

    def _bind(self) -> Parameters:
        """Follow changes to the parameters, the processors and ``torch.distributed``."""
        known, reduces = self._follow_parameters(), "reduce" in self._pipeline.roles
        self._workers: Workers = ALONE
        if (self._implicit or reduces) and several_ranks():
            self._workers = self._connect()
            if reduces and not self._aligned:
                self._workers.align(self._model, known.all)
                self._aligned = True
        return known

    def _connect(self) -> TorchWorkers:
        self._peers = self._peers or TorchWorkers(self._group)
        return self._peers

    def _check_ranks(self, known: Parameters, weight: float) -> None:
        """Refuse what would let the ranks drift apart."""
        peers, pipeline = self._connect(), self._pipeline
        if peers.size > 1 and "reduce" not in pipeline.roles:
            for parameter in known.tables:
                if (
                    parameter.store
                    and parameter.store.replicated
                    and parameter.native.requires_grad
                ):
                    raise RuntimeError(
                        f"Each rank has its own copy of the table {parameter.name}, and nothing "
                        "combines their gradients (DDP cannot), so the copies would drift apart. "
                        "List gp.AllReduce() among the processors."
                    )
        if not known.view.under_ddp:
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
        if self.param_groups[0].get("lr") == 0 and called_from(_DISTRIBUTED_CHECKPOINT):
            self._follow_parameters().clear_tables()
            return self.inner_optimizer.step()  # It only wants the state made. This is no update.
        known = self._bind()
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
            self._check_ranks(known, weight)
        arguments = (self._replay(known, closure, loss),) if closure and self._reevaluates else ()
        with held:
            if weight and self._has_nothing_to_do(known):
                self.inner_optimizer.step()
                self._pipeline.ledger.applied(None, [], 0, OPS)
                return loss
            with torch.set_grad_enabled(False):
                self._process(known, float(weight), arguments)
            if "window" in self._pipeline.roles:  # It has a copy, so none can count twice.
                known.clear_tables()
                known.clear_stock()
                self._run(known).forget_strings()
        return loss

    def _has_nothing_to_do(self, known: Parameters) -> bool:
        """Whether the wrapped optimizer can take this step as it is."""
        busy = known.tables or self.processors or self._reevaluates or known.view.meant_sparse
        return not (busy or self._loss_scaling()) and known.are_all_dense()

    def _process(self, known: Parameters, weight: float, arguments: tuple[object, ...]) -> None:
        run, overflow = self._run(known, *arguments), None
        grads = known.gradients(self._workers, run.shared.warn_once)
        if scaling := self._loss_scaling():
            factor, found = scaling
            grads = grads if factor == 1 else grads.scaled(factor)
            unseen = [p for p in parts_of(grads) if not isinstance(p, Entry) or p.ids is not None]
            overflow = found | ~OPS.isfinite(rebuilt(grads, unseen).global_norm())
            if known.tables and self._workers.size > 1:
                overflow = ddp.share_overflow(known.anchors, self._connect(), overflow)
        run.step([MicroBatch(grads, weight)], overflow, forget_strings=False)

    def flush(self) -> None:
        """Apply a partly filled accumulation window. All workers call it together."""
        known = self._bind()
        with held, torch.no_grad():
            self._run(known).flush()

    def _run(self, known: Parameters, *arguments: object) -> Run:
        def apply(grads: Gradients) -> None:
            self._updater.apply(parts_of(grads), known, arguments)

        return Run(self._pipeline, OPS, self._workers, apply)

    def _replay(
        self, known: Parameters, closure: Callable[[], object], first_loss: object
    ) -> Callable[[], object]:
        """For L-BFGS: a closure whose later evaluations also go through the processors."""
        losses = [first_loss]

        def show(grads: Gradients) -> None:
            entries = [entry for entry in entries_of(grads) if entry.parameter.store is None]
            apply_factors(entries, OPS)
            known.clear_tables()
            expose(entries, known.stock)

        def evaluate() -> object:
            if losses:
                return losses.pop()
            loss, updates, run = closure(), self.updates, Run(self._pipeline, OPS, ALONE, show)
            with torch.no_grad():
                run.step([MicroBatch(known.gradients(ALONE, run.shared.warn_once), 1.0)])
            self._memory.write("updates", np.int64(updates))
            if not self.last_step.applied:
                raise FloatingPointError(
                    f"A processor skipped ({self.last_step.reason}) in the middle of a step of "
                    f"{type(self.inner_optimizer).__name__}, which cannot be undone. Lower lr."
                )
            return loss

        return evaluate

    # Saving

    def _rank(self) -> Workers:
        return self._connect() if several_ranks() else ALONE

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, and the processors' under ``"gradpipe"``.

        Tables' rows and their optimizer state are in the model's ``state_dict``.
        """
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        known = self._follow_parameters()
        ranks, pipeline = self._rank(), self._pipeline
        origin = Origin(weakref.ref(self), Optimizer._load_processors)
        if isinstance(ranks, TorchWorkers):
            origin.ranks, origin.partial = ranks_of(self._group), pipeline.holding
        counts = np.array(self._updater.table_steps.counts(self.inner_optimizer), np.int64)
        values = {**pipeline.state(OPS, ranks), TABLE_STEPS: counts}
        values |= max_norm.noted_values(known) if pipeline.holding else {}
        own = Parts.of(optimizer_state.packed(values), origin)
        state = {**self.inner_optimizer.state_dict(), KEY: own}
        if called_from(_DISTRIBUTED_CHECKPOINT):
            self.param_groups[0].setdefault(KEY, None)  # It loads only the keys that it finds here.
            tables, entry = tables_of(self), own.to(self._device())
            state = optimizer_state.for_distributed_checkpoint(state, entry, tables)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state = post_hook(self, state) or state
        return state

    def _device(self) -> torch.device:
        return next((p.device for g in self.param_groups for p in g["params"]), torch.device("cpu"))

    def _load_processors(self, entry: object, inner: dict[str, Any] | None = None) -> None:
        """With the wrapped optimizer's state, if that is given: both, or neither."""
        values = optimizer_state.unpacked(entry, self._rank(), self._device())
        known, counts = self._follow_parameters(), values.pop(TABLE_STEPS, None)
        limited_ids = max_norm.take_noted(values, len(known.tables))
        self._pipeline.check_saved(values, self._rank(), OPS)
        counts = optimizer_state.checked_counts(counts, len(known.tables))
        with held:
            if inner is not None:
                self.inner_optimizer.load_state_dict(inner)
            if entry is not None:
                self._updater.table_steps.resume(self.inner_optimizer, counts)
            max_norm.set_noted(known, limited_ids)
            self._memory.values = self._pipeline.load_host_state(values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gave, or the state of the wrapped optimizer alone."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        inner, own = optimizer_state.split(state_dict, tables_of(self))
        self._load_processors(own, inner)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)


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


def group_of(optimizer: Optimizer) -> dist.ProcessGroup | None:
    return optimizer._group


def is_holding(optimizer: Optimizer) -> bool:
    """Whether a window is partly filled, or was loaded so."""
    optimizer._follow_parameters()
    return optimizer._pipeline.holding
