"""Rows and records that have been copied out of a table."""

from typing import NamedTuple

from numpy import ndarray

from gradpipe.common.saved import Json
from gradpipe.optim.gradients import Floats
from gradpipe.optim.slots import Slots


class Found(NamedTuple):
    """float32 rows for some keys, and whether each key has one. Several fields' are one vector."""

    rows: ndarray
    present: ndarray


class Fetched(NamedTuple):
    """What an update outside the table starts from.

    Leave it as it is: a server needs it to tell this worker's change.
    """

    handles: ndarray
    slots: Slots
    records: Floats
    present: ndarray
    steps: int
    scalars: Json
