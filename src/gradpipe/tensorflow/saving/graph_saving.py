"""Tables in the checkpoints of graph mode's ``Saver``."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.keras_base.saving.links import unpacked
from gradpipe.keras_base.training.owners import StateOwner
from gradpipe.saving.format.packing import pack
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import Tensor, Variable, callback

from .keras_files import TableLink

# This class has no public name.
_SaveableObject = tf.lookup.experimental.MutableHashTable._Saveable.__base__
_STEPS = "optimizer_steps"
_NO_EXPORT = (
    "The table {} is read through Python, so a SavedModel of this graph could not run. Save the "
    "table, and export gradpipe.tensorflow.to_static(model) of a Keras model that has "
    "table=gp.Table.load(path)."
)


class _Spec:
    """A table's key, as a ``SaveSpec``.

    A restore fails on a key that is missing, with no remedy. So that asks for the placeholder's
    key, and `SavedTable.restore` reads the table's itself.
    """

    slice_spec = ""
    device = "/device:CPU:0"

    def __init__(self, table: SavedTable) -> None:
        self._table = table

    def _probes(self) -> bool:
        return self._table.probe is not None and quirks.saver_is_building_restore()

    @property
    def name(self) -> str | None:
        return self._table.probe if self._probes() else self._table.name

    @property
    def dtype(self) -> tf.DType:
        return tf.float32 if self._probes() else tf.uint8

    @property
    def tensor(self) -> Tensor:
        table = self._table

        def refuse_export() -> None:
            if quirks.graph_is_being_exported():
                raise ValueError(_NO_EXPORT.format(table.name))

        def save() -> list[ndarray]:
            refuse_export()  # The builder may use a Saver that was made before it.
            return [table.packed()]

        refuse_export()
        return callback(save, [], [tf.uint8])[0]


class SavedTable(_SaveableObject):  # type: ignore[valid-type, misc]
    """It joins the objects that a ``Saver`` takes by default.

    Attributes:
        probe: A key that every checkpoint has, or None if the table's own must be there.
    """

    def __init__(self, placeholder: Variable, link: TableLink) -> None:
        self._link = link
        self.probe = placeholder.op.name
        super().__init__(None, [_Spec(self)], f"{placeholder.op.name}/table")
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS, self)

    def packed(self) -> ndarray:
        """Pack the table, with each optimizer's step count on it, in the order of their making."""
        link = self._link
        steps = np.array([owner.steps_on(link.store) for owner in link.owners], np.int64)
        arrays = {**link.state.save(), _STEPS: steps}
        return pack({name: np.asarray(value) for name, value in arrays.items()})

    def _load(self, data: ndarray, owners: Sequence[StateOwner], names: set[str]) -> None:
        """Load the table. Of ``owners``, those whose variables are among ``names`` go on."""
        arrays = unpacked(data.tobytes())
        saved_steps = arrays.pop(_STEPS, None)
        self._link.state.load(arrays)
        for number, owner in enumerate(owners):
            if owner.variable_names and not owner.variable_names & names:
                continue
            steps = None
            if saved_steps is not None:
                steps = [int(saved_steps[number]) if number < len(saved_steps) else 0]
            owner.resume([self._link.store], steps)

    def restore(self, restored_tensors: Sequence[Tensor], restored_shapes: object) -> Tensor:
        (restored,) = restored_tensors
        path = restored.op.inputs[0]
        owners = list(self._link.owners)  # A Saver has nothing of an optimizer that is made later.

        def load(data: ndarray) -> None:
            self._load(data, owners, _restored_names(path))

        def find(prefix: bytes) -> None:
            reader = tf.train.load_checkpoint(np.asarray(prefix).item().decode())
            if not reader.has_tensor(self.name):
                raise ValueError(
                    f"The checkpoint has no rows for the table {self.name}. To load the rest, use "
                    "Saver(var_list=tf.global_variables()). If the table was saved apart, then "
                    "call table.restore(path)."
                )
            load(reader.get_tensor(self.name))

        if self.probe is None:
            return tf.group(callback(load, [restored], []))
        return tf.group(callback(find, [path], []))


def _restored_names(path: Tensor) -> set[str]:
    """Find the names of all that a ``Saver`` restores, from the tensor of its path."""
    reads = [operation for operation in path.consumers() if operation.type == "RestoreV2"]
    return {name.decode() for read in reads for name in tf.get_static_value(read.inputs[1])}
