"""Places where PyTorch and its tools offer no hook.

Only here does this front end read the call stack, or replace something of a framework's object.
Each function names a test that fails if the framework changes.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradpipe.common.callers import called_from, frames, module_of
from gradpipe.saving.loader.gate import Gate, GuardedMethod

from .older import is_exporting

_PLAIN_INITIALIZERS = {"normal_", "uniform_", "zeros_", "ones_", "constant_"}
_DEPTH = 12  # From a placeholder's handler out to the function that a user has called.


def shaped_initializer() -> str | None:
    """Name the function of ``nn.init`` that is running, unless it only fills in a distribution.

    The others compute with the number of rows, or pass over a tensor that has no elements, and
    PyTorch does not let a tensor's class intercept them.

    Test: test_an_initializer_that_needs_a_matrix_is_refused
    """
    nearest = itertools.islice(frames(), _DEPTH)
    names = [frame.f_code.co_name for frame in nearest if module_of(frame) == "torch.nn.init"]
    return names[-1] if names and names[-1] not in _PLAIN_INITIALIZERS else None


def is_comparing_with_a_saved_entry() -> bool:
    """Say whether ``from_pretrained`` of transformers is asking for a parameter's shape.

    It passes over a module's own way to load, and wants the shape of the entry that was saved.

    Test: test_transformers
    """
    callers = (frame for frame in frames() if not module_of(frame).startswith("gradpipe."))
    caller = next(frame for frame in callers if not module_of(frame).startswith("torch."))
    return module_of(caller) == "transformers.core_model_loading"


def distributed_checkpoint_is_calling() -> bool:
    """Say whether ``torch.distributed.checkpoint`` is getting or setting an optimizer's state.

    It takes a trial step to have that state made, and keeps only the stock keys of the result.

    Test: test_distributed_checkpoint_resumes_in_a_window
    """
    return called_from("torch.distributed.checkpoint.state_dict")


def checkpoint_planner_is_comparing_sizes() -> bool:
    """Say whether ``torch.distributed.checkpoint`` wants an entry's size, to match a saved one.

    It refuses any other size, and a table's entry is as large as the table happens to be.

    Test: test_distributed_checkpoint_resumes_on_other_ranks
    """
    return called_from("checkpoint.default_planner", 4)


def checkpoint_is_sent_to_a_process() -> bool:
    """Say whether ``async_save`` is pickling a state for a process of its own.

    Test: test_a_state_can_tell_that_it_is_sent_to_a_process
    """
    return called_from("checkpoint._async_process_executor")


def safetensors_is_loading() -> bool:
    """Say whether ``load_model`` is calling, which wants a shared table's other names missing.

    Test: test_the_first_releases_safetensors_with_a_shared_table_open
    """
    return called_from("safetensors.torch")


def is_onnx_export() -> bool:
    """Say whether a model is being exported to ONNX. In PyTorch 2.6, only one exporter tells.

    Test: test_torch_bags_with_offsets
    """
    if torch.onnx.is_in_onnx_export():
        return True
    may_be_hidden = is_exporting() and not torch.compiler.is_dynamo_compiling()
    return may_be_hidden and called_from("onnx._internal.exporter._core")


def ddp_will_combine() -> bool | None:
    """In a forward pass of DDP, say whether it will combine the gradients. Elsewhere, give None.

    Test: test_ddp_tells_whether_it_will_combine
    """
    ddp = DistributedDataParallel._active_ddp_module
    return None if ddp is None else ddp.require_backward_grad_sync


@torch.compiler.assume_constant_result
def spare_guards_on_lists() -> None:
    """Before a graph breaks at a call, keep the compiler from looking into the call's lists.

    It would compile again for each length and each pattern of missing values, though it only passes
    them on. It traces the code once more, up to the break, and tells of that only through its log.

    Test: test_lists_break_the_graph_but_compile_once
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    log: Any = InstructionTranslator.current_tx().speculation_log
    next_entry = type(log).next

    def next_entry_with_lists_closed(*arguments: Any) -> Any:
        entry = next_entry(log, *arguments)
        if getattr(entry, "_failed", False):
            _close_lists(InstructionTranslator.current_tx().stack)
        return entry

    log.next = next_entry_with_lists_closed


def _close_lists(stack: list[Any]) -> None:
    """Replace the containers that a frame was given by objects that only say where to find them.

    Test: test_lists_break_the_graph_but_compile_once
    """
    from torch._dynamo import variables

    for place, item in enumerate(stack):
        if type(item) is variables.LazyVariableTracker and not item.is_realized():
            kind = item.peek_type()
        elif isinstance(item, variables.ConstDictVariable | variables.BaseListVariable):
            kind = item.python_type()
        else:
            continue
        if kind in (dict, list, tuple) and item.source is not None:
            stack[place] = variables.VariableTracker(source=item.source)


class _GuardedForward(GuardedMethod):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():  # A graph can hold no lock.
            return self.unguarded()(*arguments, **options)
        return super().__call__(*arguments, **options)


def guard_forward(model: Any, gate: Gate) -> None:
    """Make a module's calls hold a gate open. No hook runs after a ``KeyboardInterrupt``.

    Test: test_each_call_sees_one_version
    """
    if not isinstance(vars(model).get("forward"), GuardedMethod):
        vars(model)["forward"] = _GuardedForward(model, "forward", gate)


def set_trainer_progress(trainer: Any, epochs: int, steps: int) -> None:
    """Make Lightning go on after so many epochs and steps. It reads those only from its own files.

    Test: test_lightning_runs_the_epochs_that_are_left
    """
    epoch_progress = trainer.fit_loop.epoch_progress
    for counts in (epoch_progress.current, epoch_progress.total):
        counts.ready = counts.started = counts.processed = counts.completed = epochs
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = steps
    else:
        loop.manual_optimization.optim_step_progress.total.completed = steps
