"""Which shard of a table each id belongs to."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import hashes
from gradpipe.kernels import index as kernels


class Shard(NamedTuple):
    """One of the parts into which a table is split by id."""

    number: int
    shards: int


UNSPLIT = Shard(0, 1)


def owners_of(keys: ndarray, shards: int) -> ndarray:
    """Return the number of the shard that owns each key. Saved tables rest on this assignment."""
    owners = np.empty(len(keys), np.int64)
    kernels.owners(hashes(keys), shards, owners)
    return owners
