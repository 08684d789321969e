"""What `gradpipe.ids.conversion` does to a column, done to tensors inside a graph."""

from __future__ import annotations

import tensorflow as tf

from gradpipe.ids import uuids
from gradpipe.ids.conversion import IN_BRACKETS, NOT_SPELLED
from gradpipe.tensorflow import quirks

from .inputs import GivenIds, checked


def as_kind(name: str, ids: GivenIds, kind: str | None) -> GivenIds:
    """Turn integers into text, or text into integers, as a declared kind asks."""
    has_text = ids.tensor.dtype == tf.string
    if kind is None or (kind != "uuid" and has_text == (kind == "string")):
        return ids
    _refuse_onnx(f"convert {ids.tensor.dtype.name} ids to kind={kind!r}")
    values, present, _ = ids.flat
    values = values if has_text else tf.strings.as_string(values)
    if kind == "string":
        return GivenIds(ids.shaped_like(values), present)
    is_filled = tf.strings.length(values) > 0
    present = is_filled if present is None else present & is_filled
    if kind == "uuid":
        return GivenIds(ids.shaped_like(_canonical_uuids(name, values, present)), present)
    text = tf.where(present, values, "0")
    pattern = "0|-?[1-9][0-9]{0,18}" if kind == "int64" else "0|[1-9][0-9]{0,19}"
    error = ValueError(f"with kind={kind!r}, some text {NOT_SPELLED}")
    with checked(name, tf.strings.regex_full_match(text, pattern), error):
        numbers = tf.strings.to_number(text, tf.as_dtype(kind))
    return GivenIds(ids.shaped_like(numbers), present)


def _canonical_uuids(name: str, texts: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
    as_bytes = tf.cast(tf.io.decode_raw(texts, tf.uint8, fixed_length=uuids.BYTES), tf.int32)
    spelled = tf.strings.reduce_join(tf.gather([f"{n:02x}" for n in range(256)], as_bytes), 1)
    texts = tf.where(tf.strings.length(texts) == uuids.BYTES, spelled, tf.strings.lower(texts))
    groups = [f"([0-9a-f]{{{digits}}})" for digits in (8, 4, 4, 4, 12)]
    texts = tf.strings.regex_replace(texts, f"^{''.join(groups)}$", r"\1-\2-\3-\4-\5")
    is_uuid = tf.strings.regex_full_match(texts, "-".join(groups))
    with checked(name, is_uuid | ~present, ValueError(f"some text {uuids.NOT_A_UUID}")):
        return tf.identity(texts)


def _refuse_onnx(work: str) -> None:
    if quirks.is_converting_to_onnx():
        raise ValueError(f"ONNX has no operations to {work}. Export a SavedModel instead.")


def split(name: str, texts: tf.Tensor, separator: str) -> tf.RaggedTensor:
    """Make a list of each text in a vector, without spaces around the pieces or empty ones."""
    _refuse_onnx("split text")
    if texts.dtype != tf.string:
        texts = tf.strings.as_string(texts)
    in_brackets = tf.strings.regex_full_match(texts, r"(?s)\[.*\]")
    with checked(name, ~in_brackets, ValueError(f"some text {IN_BRACKETS}")):
        lists = tf.strings.split(tf.identity(texts), separator)
    pieces = tf.strings.regex_replace(lists.values, "^ +| +$", "")
    is_filled = lists.with_values(tf.strings.length(pieces) > 0)
    return tf.ragged.boolean_mask(lists.with_values(pieces), is_filled)
