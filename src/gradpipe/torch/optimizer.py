"""The PyTorch optimizer wrapper."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from .. import _checks, _saved
from ..pipeline import stages as plan
from ..pipeline.accumulate import Accumulate
from ..pipeline.allreduce import AllReduce, ShardExchange
from ..pipeline.backend import Parameter, Workers
from ..pipeline.checks import non_finite
from ..pipeline.gradients import ALONE, Entry, Gradients, settle
from ..pipeline.health import Health
from ..pipeline.ledger import TRANSIENT, Step
from ..pipeline.processor import GradientProcessor
from ..pipeline.runner import Piece, Pipeline, Run
from . import amp
from .anchor import WRAPPERS, TableParameter, several_ranks
from .backend import OPS, DictMemory, describe, entry_of, on_host
from .model import ModelView, SyncWatch, sharded_error
from .updater import Updater, show
from .workers import TorchWorkers

_SHARD_EXCHANGE = ShardExchange()


class Optimizer(amp.SeesOverflows):
    """Runs gradient processors before any PyTorch optimizer, and lets it train tables.

    Args:
        optimizer: The optimizer to wrap. ``param_groups`` and ``state`` are its own.
        processors: They run in this order, on dense, sparse and table gradients together.
        model: The module whose ``named_parameters()`` names the parameters.
        process_group: The workers for `AllReduce`; by default, all of ``torch.distributed``.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        processors: Iterable[GradientProcessor] = (),
        *,
        model: nn.Module,
        process_group: Any = None,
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

    inner_optimizer: optim.Optimizer
    _model: nn.Module

    def __getstate__(self) -> dict[str, Any]:
        kept = ("inner_optimizer", "_model", "_memory", "_pipeline", "_watch", "_group", "_aligned")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._updater = Updater(self.inner_optimizer)
        self._identities: list[int] = []
        self._parameters: list[Parameter] = []
        self._peers: TorchWorkers | None = None
        closure = inspect.signature(self.inner_optimizer.step).parameters.get("closure")
        self._reevaluates = closure is not None and closure.default is closure.empty
        WRAPPERS.add(self)

    # The wrapped optimizer's

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.inner_optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.inner_optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.inner_optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.inner_optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        return self.inner_optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self.inner_optimizer.defaults = defaults

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner_optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or type(self.inner_optimizer).zero_grad is not optim.Optimizer.zero_grad:
            self.inner_optimizer.zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def __repr__(self) -> str:
        return f"Optimizer({self.inner_optimizer!r}, {self.processors!r})"

    # The pipeline's

    @property
    def processors(self) -> list[GradientProcessor]:
        """The processors, in order. The list may be changed between updates."""
        return self._pipeline.processors

    @processors.setter
    def processors(self, processors: Iterable[GradientProcessor]) -> None:
        self._pipeline.processors = plan.check_processors(processors)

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
        return self._pipeline.health()

    def _bind(self) -> None:
        """Follow changes to the parameters, the processors and ``torch.distributed``."""
        pairs = [(param, group) for group in self.param_groups for param in group["params"]]
        self._groups = [group for _, group in pairs]
        identities = [id(param) for param, _ in pairs]
        if identities != self._identities:
            self._describe([param for param, _ in pairs])
            self._identities = identities
        self._pipeline.bind(self._parameters, self._names, self._implicit)
        self._workers: Workers = ALONE
        if several_ranks() and (self._implicit or self._pipeline.has(AllReduce)):
            self._workers = self._connect()
            if not self._aligned and self._pipeline.has(AllReduce):
                self._workers.align(self._model, self._parameters)
                self._aligned = True

    def _connect(self) -> TorchWorkers:
        self._peers = self._peers or TorchWorkers(self._group)
        return self._peers

    def _describe(self, params: list[Tensor]) -> None:
        self._view = view = ModelView(self._model)
        parameters = []
        for index, param in enumerate(params):
            name = view.names.get(id(param), f"parameter{index}")
            if hasattr(param, "device_mesh"):
                raise sharded_error(name)
            store = param.store if isinstance(param, TableParameter) else None
            reduced = store is None and id(param) in view.under_ddp
            parameters.append(describe(name, index, param, store=store, reduced=reduced))
            if store is not None:
                self._updater.check_table(parameters[-1], self._groups[index])
        self._parameters = parameters
        self._names = list(dict.fromkeys([*view.names.values(), *(p.name for p in parameters)]))
        apart = [p.store for p in parameters if p.store is not None and not p.store.replicated]
        needed = any(store.peers is not None or view.under_ddp for store in apart)
        self._implicit = _SHARD_EXCHANGE if needed else None

    def _gradients(self) -> Gradients:
        entries, absent = [], []
        for parameter in self._parameters:
            native = parameter.native
            if parameter.store is not None:
                if found := native.gradient():
                    own, factor = found
                    tensors = torch.from_numpy(own.rows), torch.from_numpy(own.ids)
                    entry = Entry(
                        parameter, *tensors, own.norms[0], None if factor == 1 else factor
                    )
                    entry.origin = own.positions, own.epochs
                    entries.append(entry)
                    continue
            elif native.grad is not None:
                entries.append(entry_of(parameter, native.grad))
                if entries[-1].ids is None and id(native) in self._view.meant_sparse:
                    self._pipeline.warn_once(
                        f"{parameter.name} has sparse=True but a dense gradient, so every row is "
                        "updated. A regulariser or a tied layer uses the whole matrix: use "
                        "weight_decay, or penalise the layer's output."
                    )
                continue
            if native.requires_grad:
                absent.append(parameter)
        return Gradients(entries, absent, OPS, self._workers)

    def _check_ranks(self, weight: float) -> None:
        """Refuse what would let the ranks drift apart."""
        peers, pipeline = self._connect(), self._pipeline
        if peers.size > 1 and not pipeline.has(AllReduce):
            for parameter in self._parameters:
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
        if not self._view.under_ddp:
            return
        if not self._watch.synced:
            raise RuntimeError(
                "step() follows a pass under DDP's no_sync(), whose gradients were never combined. "
                "Drop no_sync(), or drop DDP and list gp.AllReduce() after gp.Accumulate()."
            )
        if pipeline.has(Accumulate | AllReduce):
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
        if self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks:
            return optim.Optimizer.profile_hook_step(Optimizer._step)(self, closure, weight=weight)
        return self._step(closure, weight=weight)

    # Otherwise PyTorch wraps it in a profiler range, which costs a twentieth of a small step.
    step.hooked = True

    def _step(self, closure: Callable[[], Any] | None, *, weight: Any) -> Any:
        weight = weight.item() if isinstance(weight, Tensor | np.ndarray) else weight
        _checks.number("weight", weight, 0)
        self._bind()
        if self._reevaluates and (closure is None or self._pipeline.has(Accumulate | AllReduce)):
            raise ValueError(
                f"{type(self.inner_optimizer).__name__} evaluates the loss itself. Pass a closure, "
                "and list neither Accumulate nor AllReduce."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if several_ranks():
            self._check_ranks(weight)
        if weight and self._has_nothing_to_do():
            self.inner_optimizer.step()
            self._pipeline.ledger.applied(None, [], 0, OPS)
            return loss
        arguments = (self._replay(closure, loss),) if closure and self._reevaluates else ()
        with torch.set_grad_enabled(False):
            grads, overflow = self._gradients(), None
            if scaling := self._loss_scaling():
                factor, found = scaling
                grads = grads if factor == 1 else grads._times(factor)
                sparse = grads._with([e for e in grads._entries if e.ids is not None])
                overflow = found | non_finite(sparse)[0]
            self._run(*arguments).step([Piece(grads, float(weight))], overflow)
        held = self._pipeline.has(Accumulate)  # It has a copy, so none can count twice.
        for parameter in self._parameters:
            if held or parameter.store is not None:
                parameter.native.grad = None
        return loss

    def _has_nothing_to_do(self) -> bool:
        """Whether the wrapped optimizer can take this step as it is."""
        if self.processors or self._reevaluates or self._view.meant_sparse or self._loss_scaling():
            return False
        return not any(
            p.store is not None or getattr(p.native.grad, "layout", torch.strided) != torch.strided
            for p in self._parameters
        )

    def flush(self) -> None:
        """Apply a partly filled accumulation window. All workers call it together."""
        self._bind()
        with torch.no_grad():
            self._run().flush()

    def _run(self, *arguments: Any) -> Run:
        def apply(grads: Gradients) -> None:
            self._updater.apply(grads._entries, self._parameters, self._groups, arguments)

        return Run(self._pipeline, OPS, self._workers, apply)

    def _replay(self, closure: Callable[[], Any], first_loss: Any) -> Callable[[], Any]:
        """For L-BFGS: a closure whose later evaluations also go through the processors."""
        losses = [first_loss]

        def expose(grads: Gradients) -> None:
            settle(grads._entries, OPS)
            show(grads._entries, self._parameters)

        def evaluate() -> Any:
            if losses:
                return losses.pop()
            loss, updates = closure(), self.updates
            with torch.no_grad():
                Run(self._pipeline, OPS, ALONE, expose).step([Piece(self._gradients(), 1.0)])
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
        values = {k: v for k, v in self._memory.values.items() if not k.startswith(TRANSIENT)}
        values |= self._pipeline.host_state(self._rank())
        own = {
            "version": _saved.VERSION,
            "tensors": {k: v.clone() for k, v in values.items() if isinstance(v, Tensor)},
            "host": {
                k: torch.from_numpy(np.array(v))
                for k, v in values.items()
                if not isinstance(v, Tensor)
            },
        }
        state = {**self.inner_optimizer.state_dict(), "gradpipe": own}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state = post_hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gave, or the state of the wrapped optimizer alone."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        own = state_dict.get("gradpipe", {"version": _saved.VERSION, "tensors": {}, "host": {}})
        with _saved.reading("the optimizer's state"):
            _saved.check_version(own["version"])
            values = {key: on_host(value).copy()[()] for key, value in own["host"].items()}
            values |= {key: value.clone() for key, value in own["tensors"].items()}
        self._pipeline.check_saved(values, self._rank())
        self.inner_optimizer.load_state_dict(
            {k: v for k, v in state_dict.items() if k != "gradpipe"}
        )
        self._memory.values = self._pipeline.load_host_state(values)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)
