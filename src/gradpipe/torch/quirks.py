"""Places where PyTorch and its tools offer no hook. Each has a test that fails if that changes."""

from __future__ import annotations

import itertools

from torch.nn.parallel import DistributedDataParallel

from gradpipe.common.callers import frames, module_of

_PLAIN_INITIALIZERS = {"normal_", "uniform_", "zeros_", "ones_", "constant_"}
_DEPTH = 12  # From a placeholder's handler out to the function that a user has called.


def shaped_initializer() -> str | None:
    """Name the function of ``nn.init`` that is running, unless it only fills in a distribution.

    The others compute with the number of rows, or pass over a tensor that has no elements, and
    PyTorch does not let a tensor's class intercept them.
    """
    nearest = itertools.islice(frames(), _DEPTH)
    names = [frame.f_code.co_name for frame in nearest if module_of(frame) == "torch.nn.init"]
    return names[-1] if names and names[-1] not in _PLAIN_INITIALIZERS else None


def is_comparing_with_a_saved_entry() -> bool:
    """Say whether ``from_pretrained`` of transformers is asking for a parameter's shape.

    It passes over a module's own way to load, and wants the shape of the entry that was saved.
    """
    callers = (frame for frame in frames() if not module_of(frame).startswith("gradpipe."))
    caller = next(frame for frame in callers if not module_of(frame).startswith("torch."))
    return module_of(caller) == "transformers.core_model_loading"


def ddp_will_combine() -> bool | None:
    """In a forward pass of DDP, say whether it will combine the gradients. Elsewhere, give None."""
    ddp = DistributedDataParallel._active_ddp_module
    return None if ddp is None else ddp.require_backward_grad_sync
