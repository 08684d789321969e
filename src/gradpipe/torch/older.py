"""What older releases of PyTorch lack."""

from __future__ import annotations

import functools
import inspect
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

# Outside of compiled code, PyTorch 2.6 sets this flag only while it exports.
is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)

uncompiled = torch.compiler.disable
if "reason" in inspect.signature(uncompiled).parameters:
    uncompiled = functools.partial(
        uncompiled,
        reason="A table is read through Python. To export the model, use gradpipe.torch.to_static.",
    )

# Options for an operation that runs on the host, which a CUDA graph would replay without running.
OUTSIDE_CUDA_GRAPHS: dict[str, Any] = {}
if "tags" in inspect.signature(torch.library.custom_op).parameters:
    OUTSIDE_CUDA_GRAPHS["tags"] = (torch.Tag.cudagraph_unsafe,)

# Gloo's threads let go of a transfer just after it ends, and need the GIL if that frees a tensor.
# Before PyTorch 2.8, destroying a group waits for those threads with the GIL held, and so for
# ever. The last transfers are therefore kept here, for Python's own thread to free.
last_transfers: deque[dist.Work] = deque(maxlen=4 if torch.__version__ < "2.8" else 0)


def store_of_group(group: Any) -> dist.Store:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)
