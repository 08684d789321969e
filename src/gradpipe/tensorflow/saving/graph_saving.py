"""Tables in the checkpoints of graph mode's ``Saver``."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.keras_base.saving.links import unpacked
from gradpipe.keras_base.training.owners import StateOwner
from gradpipe.saving.format.packing import pack
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import Tensor, Variable, callback

from . import saveables
from .keras_files import TableLink

_STEPS = "optimizer_steps"
_NO_EXPORT = (
    "The table {} is read through Python, so a SavedModel of this graph could not run. Use "
    "gradpipe.tensorflow.v1.export_frozen, or to_static for a Keras model."
)


class SavedTable:
    """A table goes into every checkpoint that its placeholder goes into.

    Attributes:
        load_tfras: Loads the table from a checkpoint of TFRA's, and says whether that had it.
        restore_imported: Makes the stock operations by which an imported graph takes the table's
            bytes. Their result is True.
    """

    def __init__(self, placeholder: Variable, link: TableLink) -> None:
        self._link = link
        self._placeholder = placeholder
        self.name = f"{placeholder.op.name}/table"
        table_spec = saveables.Spec(self.name, tf.uint8, placeholder.device, self._tensor)
        self.specs = [saveables.own_spec(placeholder), table_spec]
        self.load_tfras: Callable[[str], bool] | None = None
        self.restore_imported: Callable[[Tensor], Tensor] | None = None
        saveables.take_over(placeholder, self)

    def leave_rows_out(self) -> None:
        del self.specs[1:]

    def _tensor(self) -> Tensor:
        def refuse_export() -> None:
            if quirks.graph_is_being_exported():
                raise ValueError(_NO_EXPORT.format(self.name))

        def save() -> list[ndarray]:
            refuse_export()  # The builder may use a Saver that was made before it.
            return [self.packed()]

        refuse_export()
        return callback(save, [], [tf.uint8])[0]

    def packed(self) -> ndarray:
        """Pack the table, with each optimizer's step count on it, in the order of their making."""
        link = self._link
        steps = np.array([owner.steps_on(link.store) for owner in link.owners], np.int64)
        arrays = {**link.state.save(), _STEPS: steps}
        return pack({name: np.asarray(value) for name, value in arrays.items()})

    def _load(self, prefix: str, owners: Sequence[StateOwner], names: set[str]) -> bool:
        """Load the table. Of ``owners``, those whose variables are among ``names`` go on."""
        reader = tf.train.load_checkpoint(prefix)
        saved_steps = None
        if reader.has_tensor(self.name):
            arrays = unpacked(reader.get_tensor(self.name).tobytes())
            saved_steps = arrays.pop(_STEPS, None)
            self._link.state.load(arrays)
        elif self.load_tfras is None or not self.load_tfras(prefix):
            raise ValueError(
                f"The checkpoint has no rows for the table {self.name}. To load the rest, use "
                "Saver(var_list=v1.trainable_wrapper_filter(tf.global_variables())[0]). If the "
                "table was saved apart, then call table.restore(path)."
            )
        for number, owner in enumerate(owners):
            if owner.variable_names and not owner.variable_names & names:
                continue
            steps = None
            if saved_steps is not None:
                steps = [int(saved_steps[number]) if number < len(saved_steps) else 0]
            owner.resume([self._link.store], steps)
        return True

    def restore(self, path: Tensor) -> Tensor:
        if len(self.specs) == 1:
            return self._placeholder.initializer
        owners = list(self._link.owners)  # A Saver has nothing of an optimizer that is made later.

        def load(prefix: str) -> bool:
            return self._load(prefix, owners, _restored_names(path))

        loaded = saveables.on_restore(load, path)
        if self.restore_imported is not None:
            packed = saveables.read_key(path, self.name, tf.uint8)
            loaded = saveables.if_imported(self.restore_imported(packed), otherwise=loaded)
        return tf.group(self._placeholder.initializer, loaded)


def _restored_names(path: Tensor) -> set[str]:
    """Find the names of all that a ``Saver`` restores, from the tensor of its path."""
    reads = [operation for operation in path.consumers() if operation.type == "RestoreV2"]
    return {name.decode() for read in reads for name in tf.get_static_value(read.inputs[1])}
