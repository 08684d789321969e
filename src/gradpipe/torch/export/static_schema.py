"""The schema in a static layer's state."""

from __future__ import annotations

import json
from typing import Any

from torch import nn

from gradpipe.common.saved import reading
from gradpipe.saving.schema import Schema
from gradpipe.torch.saving.table_state import check_schema

from .static_rows import json_tensor

SCHEMA = "gradpipe_schema"


class StaticLayer(nn.Module):
    """It has its schema in a buffer, as JSON. States and pickles of release 0.1 have none."""

    def saved_schema(self) -> Schema:
        raise NotImplementedError

    def record_schema(self) -> None:
        """Call this once the layer is complete."""
        device = next(self.buffers()).device
        self.register_buffer(SCHEMA, json_tensor(self.saved_schema()).to(device))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        entry = state.pop(prefix + SCHEMA, None)
        if entry is not None:
            with reading(prefix + SCHEMA):
                saved = json.loads(entry.numpy(force=True).tobytes())
            check_schema([saved], self.saved_schema(), prefix or type(self).__name__)
        if SCHEMA in self._buffers:
            state[prefix + SCHEMA] = self._buffers[SCHEMA]
        super()._load_from_state_dict(state, prefix, *rest)
