"""What a static layer does differently while it is traced for ONNX.

tf2onnx has no ``searchsorted`` and no ``bitcast``, and compares strings as if they were numbers.
It only logs that, and writes a file that cannot run.
"""

from __future__ import annotations

import tensorflow as tf

from gradpipe.ids.keys import Id
from gradpipe.ids.reading import padding_key
from gradpipe.layers import static
from gradpipe.tensorflow.embeddings import inputs, pooling
from gradpipe.tensorflow.graph import Tensor
from gradpipe.tensorflow.quirks import is_converting_to_onnx, onnx_takes_lookup_tables


def check_strings_convert() -> None:
    if is_converting_to_onnx() and not onnx_takes_lookup_tables():
        raise ValueError(
            "This way to ONNX would leave out the vocabulary of a table of strings. Call "
            "tf2onnx.convert.from_keras(static, input_signature, output_path=path) instead."
        )


def search(known: tf.Variable, count: int, ids: Tensor) -> Tensor:
    """Where each id is among the first ``count`` of ``known``, if it is there at all."""
    found = tf.zeros_like(ids)
    for stride in static.strides(count):
        found += stride * tf.cast(tf.gather(known, found + stride) <= ids, tf.int64)
    return found


def is_padding(ids: Tensor, padding_id: Id) -> Tensor:
    if ids.dtype not in (tf.string, tf.uint64) or not is_converting_to_onnx():
        return inputs.is_padding(ids, padding_id)
    key = tf.constant(padding_key(padding_id, ids.dtype.name))
    if ids.dtype == tf.uint64:
        return tf.equal(tf.cast(ids, tf.int64), key[0])
    numbers = tf.unique(tf.concat([key, tf.reshape(ids, [-1])], 0), tf.int64).idx
    return tf.reshape(tf.equal(numbers[1:], numbers[0]), tf.shape(ids))


def pool(rows: Tensor, offsets: Tensor, weights: Tensor, combiner: str) -> Tensor:
    """tf2onnx's sum of segments fails if there are no ids, so it is given one more bag of one."""
    if not is_converting_to_onnx():
        return pooling.pool(rows, offsets, weights, combiner)
    rows, weights = tf.pad(rows, [[0, 1], [0, 0]]), tf.pad(weights, [[0, 1]])
    return pooling.pool(rows, tf.concat([offsets, offsets[-1:] + 1], 0), weights, combiner)[:-1]


class StaticPaddingMask(inputs.PaddingMask):
    def call(self, ids: Tensor) -> Tensor:
        return ~is_padding(ids, self.padding_id)
