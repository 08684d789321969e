"""A layer call's tensors on their way through a callback, and the batch that they make there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.ids.batch import Batch, batch_of, joined, joined_weights
from gradpipe.ids.column import Column, checked_offsets
from gradpipe.ids.keys import Id, naming
from gradpipe.ids.reading import checked
from gradpipe.ids.space import IdSpace
from gradpipe.ids.strings import MISSING, Strings
from gradpipe.tensorflow.graph import Tensor


class Request(NamedTuple):
    """One field's flat ids, or a matrix with a column of integers for each field."""

    ids: Tensor
    present: Tensor = None
    padding_id: Id | None = None
    offsets: Tensor = None
    weights: Tensor = None
    combiner: str = "sum"


class Packing:
    """All fields' strings go as one run of bytes, or each would become a Python object."""

    def __init__(self, requests: Sequence[Request], names: Sequence[str]) -> None:
        self._names = names
        self._paddings = [request.padding_id for request in requests]
        self._combiners = [request.combiner for request in requests]
        self.of_strings = [request.ids.dtype == tf.string for request in requests]
        self._extras = [
            [x is not None for x in (r.present, r.offsets, r.weights)] for r in requests
        ]
        only_ids = not any(self.of_strings) and not any(map(any, self._extras))
        one_bag = self._extras == [[False, True, False]] and not any(self.of_strings)
        self._alike = one_bag or (only_ids and len(set(self._paddings)) == 1)

    @staticmethod
    def tensors(requests: Sequence[Request]) -> list[Tensor]:
        texts = [request.ids for request in requests if request.ids.dtype == tf.string]
        tensors = []
        if texts:
            every = tf.concat(texts, 0)
            tensors.append(tf.io.decode_raw(tf.strings.reduce_join(every), tf.uint8))
            tensors += [tf.strings.length(every), tf.concat(tf.shape_n(texts), 0)]
        for r in requests:
            own = None if r.ids.dtype == tf.string else r.ids, r.present, r.offsets, r.weights
            tensors += [tensor for tensor in own if tensor is not None]
        return tensors

    def batch(self, arrays: Sequence[ndarray], spaces: Sequence[IdSpace], training: bool) -> Batch:
        names, weights = self._names, None
        if self._alike:
            offsets = arrays[-1] if self._extras[0][1] else None
            ids = arrays[0].T if arrays[0].ndim == 2 else list(arrays[: len(names)])
            batch = batch_of(spaces, ids, training, self._paddings[0], offsets, names)
        else:
            columns, given = zip(*self._columns(iter(arrays)), strict=True)
            batch = joined(spaces, columns, training, self._paddings, names)
            weights = joined_weights(columns, given)
        batch.weigh(self._combiners, weights)
        return batch

    def _columns(self, arrays: Iterator[ndarray]) -> Iterator[tuple[Column, ndarray | None]]:
        if any(self.of_strings):
            every = Strings.from_lengths(next(arrays), next(arrays))
            ends = np.cumsum(next(arrays)).tolist()
            spans = map(slice, [0, *ends], ends)
        for name, of_strings, extras in zip(
            self._names, self.of_strings, self._extras, strict=True
        ):
            values = every[next(spans)] if of_strings else next(arrays)
            present, offsets, weights = (next(arrays) if given else None for given in extras)
            with naming(name):
                if any(
                    own is not None and own.shape != (len(values),) for own in (present, weights)
                ):
                    raise ValueError("its weights or mask do not fit its ids. Pass one for each.")
                if present is not None and isinstance(values, Strings):
                    values.lengths[~present] = MISSING
                column = checked(Column.of(values, present))
                if offsets is not None:
                    column.offsets = checked_offsets(offsets, len(values))
            yield column, weights
