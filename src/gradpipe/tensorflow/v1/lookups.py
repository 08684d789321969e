"""TFRA's lookups. ``partition_strategy`` and ``validate_indices`` are ignored there too."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from gradpipe.layers.fields import check_combiner
from gradpipe.pipeline.backend import Tensor
from gradpipe.tensorflow.embeddings import pooling
from gradpipe.tensorflow.graph import in_session_graph, plain_python

from .variable import Variable


class ModelMode:
    """Whether lookups that are made from now on can be trained.

    Attributes:
        CURRENT_SETTING: ``ModelMode.TRAIN`` or ``ModelMode.INFERENCE``.

    Example:
        >>> v1.get_model_mode() == v1.ModelMode.TRAIN
        True
    """

    TRAIN, INFERENCE = "train", "inference"
    CURRENT_SETTING = TRAIN


def get_model_mode() -> str:
    """The present `ModelMode`: ``"train"`` or ``"inference"``.

    Example:
        >>> v1.get_model_mode()
        'train'
    """
    return ModelMode.CURRENT_SETTING


def enable_train_mode() -> None:
    """Give later lookups a gradient, as they have by default.

    Example:
        >>> v1.enable_train_mode()
        >>> v1.get_model_mode()
        'train'
    """
    ModelMode.CURRENT_SETTING = ModelMode.TRAIN


def enable_inference_mode() -> None:
    """Let later lookups read the same rows, with no gradient.

    Example:
        >>> v1.enable_inference_mode()
        >>> v1.get_model_mode()
        'inference'
        >>> v1.enable_train_mode()
    """
    ModelMode.CURRENT_SETTING = ModelMode.INFERENCE


def _only(params: Variable | Sequence[Variable]) -> Variable:
    own = params[0] if isinstance(params, list | tuple) and len(params) == 1 else params
    if not isinstance(own, Variable):
        raise TypeError(f"params is a {type(own).__name__}. Pass one result of get_variable.")
    return own


def _result(rows: Tensor, params: Variable, return_trainable: bool) -> Tensor:
    anchor = params.layer.embeddings
    return (rows, anchor.value if in_session_graph() else anchor) if return_trainable else rows


@plain_python
def embedding_lookup(
    params: Variable | Sequence[Variable],
    ids: Tensor,
    partition_strategy: str | None = None,
    name: str | None = None,
    validate_indices: bool | None = None,
    max_norm: float | None = None,
    return_trainable: bool = False,
) -> Tensor:
    """The rows of ids of any shape, as ``[..., dim]``. An absent id reads as its first value.

    ``embedding_lookup_unique`` is the same function, since repeated ids are always merged.
    ``partition_strategy`` and ``validate_indices`` are ignored.

    Args:
        params: The table.
        ids: Keys of its ``key_dtype``.
        name: The operations' name scope.
        max_norm: Scale what is read to at most this L2 norm.
        return_trainable: Also return the table's placeholder, for ``var_list`` and ``get_slot``.

    Example:
        >>> v1.embedding_lookup(v1.Variable(dim=2, initializer=0.5), [2**60]).numpy()
        array([[0.5, 0.5]], dtype=float32)
    """
    params = _only(params)
    ids, layer = tf.convert_to_tensor(ids, params.key_dtype), params.layer
    with tf.compat.v1.name_scope(name, "embedding_lookup"):
        if get_model_mode() == ModelMode.INFERENCE:
            rows = tf.stop_gradient(params.lookup(ids))
        else:
            rows = layer.embed(layer.ids_in(ids), None, True)
        return _result(pooling.limit_norm(rows, max_norm), params, return_trainable)


embedding_lookup_unique = embedding_lookup  # Repeated ids are always merged.


def _pooled(rows: Tensor, weights: Tensor, bags: Tensor, count: Tensor, combiner: str) -> Tensor:
    check_combiner(combiner)
    shares = tf.ones_like(rows[:, :1]) if weights is None else tf.cast(weights, rows.dtype)[:, None]
    sums = tf.math.unsorted_segment_sum(rows * shares, bags, count)
    if combiner == "sum":
        return sums
    totals = tf.math.unsorted_segment_sum(shares if combiner == "mean" else shares**2, bags, count)
    totals = tf.where(tf.equal(totals, 0), 1.0, totals)
    return sums / (totals if combiner == "mean" else tf.sqrt(totals))


def _values(ids: tf.SparseTensor, weights: tf.SparseTensor | None) -> Tensor:
    if not isinstance(ids, tf.SparseTensor) or not isinstance(weights, tf.SparseTensor | None):
        raise TypeError("The ids and any weights must be sparse. Pass them as tf.SparseTensor.")
    return None if weights is None else weights.values


@plain_python
def embedding_lookup_sparse(
    params: Variable | Sequence[Variable],
    sp_ids: tf.SparseTensor,
    sp_weights: tf.SparseTensor | None,
    partition_strategy: str | None = None,
    name: str = "embedding_lookup_sparse",
    combiner: str = "mean",
    max_norm: float | None = None,
    return_trainable: bool = False,
) -> Tensor:
    """Pools each row of ``sp_ids``, up to the last that has any.

    The other arguments are those of `embedding_lookup`.

    Args:
        sp_ids: A sparse matrix, with a bag of ids in each row.
        sp_weights: A weight ``w`` for each id, or None for ones.
        combiner: ``"sum"`` gives ``sum(w * row)``. ``"mean"`` divides that by ``sum(w)``, and
            ``"sqrtn"`` by ``sqrt(sum(w * w))``.

    Example:
        >>> table, bags = v1.Variable(initializer=1.0), tf.ragged.constant([[7, 8], [9]], tf.int64)
        >>> rows = v1.embedding_lookup_sparse(table, bags.to_sparse(), None, combiner="sum")
        >>> rows.numpy().tolist()
        [[2.0], [1.0]]
    """
    weights, bags = _values(sp_ids, sp_weights), sp_ids.indices[:, 0]
    rows = embedding_lookup(params, sp_ids.values, name=name, max_norm=max_norm)
    count = tf.maximum(tf.reduce_max(bags), -1) + 1
    return _result(_pooled(rows, weights, bags, count, combiner), _only(params), return_trainable)


@plain_python
def safe_embedding_lookup_sparse(
    embedding_weights: Variable | Sequence[Variable],
    sparse_ids: tf.SparseTensor,
    sparse_weights: tf.SparseTensor | None = None,
    combiner: str = "mean",
    default_id: int | str | None = None,
    name: str = "safe_embedding_lookup_sparse",
    partition_strategy: str | None = None,
    max_norm: float | None = None,
    return_trainable: bool = False,
) -> Tensor:
    """Pools the last axis of sparse ids, and gives a row for empty bags too.

    The other arguments are those of `embedding_lookup_sparse`.

    Args:
        embedding_weights: The table.
        sparse_ids: A sparse tensor of two or more axes.
        sparse_weights: Their weights. Unless bags are summed, ids whose weight is not positive are
            left out.
        default_id: The id whose row an empty bag gives. Without one, it gives zeros.

    Example:
        >>> table, bags = v1.Variable(initializer=1.0), tf.ragged.constant([[7, 8], []], tf.int64)
        >>> v1.safe_embedding_lookup_sparse(table, bags.to_sparse()).numpy().tolist()
        [[1.0], [0.0]]
    """
    params, weights = _only(embedding_weights), _values(sparse_ids, sparse_weights)
    shape, ids = sparse_ids.dense_shape[:-1], sparse_ids.values
    strides = tf.math.cumprod(shape, exclusive=True, reverse=True)
    bags, count = tf.reduce_sum(sparse_ids.indices[:, :-1] * strides, 1), tf.reduce_prod(shape)
    if weights is not None and combiner != "sum":
        ids, bags, weights = (tf.boolean_mask(own, weights > 0) for own in (ids, bags, weights))
    if default_id is not None:
        empty = tf.where(
            tf.equal(tf.math.unsorted_segment_sum(tf.ones_like(bags), bags, count), 0)
        )[:, 0]
        ids = tf.concat([ids, tf.fill(tf.shape(empty), tf.constant(default_id, ids.dtype))], 0)
        bags = tf.concat([bags, empty], 0)
        if weights is not None:
            weights = tf.concat([weights, tf.ones_like(empty, weights.dtype)], 0)
    rows = embedding_lookup(params, ids, name=name, max_norm=max_norm)
    pooled = tf.reshape(
        _pooled(rows, weights, bags, count, combiner), tf.concat([shape, [params.dim]], 0)
    )
    return _result(pooled, params, return_trainable)
