"""TFRA's lookups. ``partition_strategy`` and ``validate_indices`` are ignored there too."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from gradpipe.layers.fields import check_combiner
from gradpipe.tensorflow.embeddings.ops import limit_norm
from gradpipe.tensorflow.graph import Tensor, plain_python

from .policies import noting_use
from .serving.frozen import mark_lookup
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


def _single_table(params: Variable | Sequence[Variable]) -> Variable:
    """Return the table that ``params`` names. As in TFRA, it may be a list of one."""
    table = params[0] if isinstance(params, list | tuple) and len(params) == 1 else params
    table = getattr(table, "params", table) if isinstance(table, tf.Variable) else table
    if not isinstance(table, Variable):
        raise TypeError(f"params is a {type(table).__name__}. Pass one result of get_variable.")
    return table


def _result(rows: Tensor, table: Variable, return_trainable: bool) -> Tensor:
    """Return the rows, and if it is asked for, the variable that stands for their table."""
    return (rows, table.saveable) if return_trainable else rows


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
    table = _single_table(params)
    ids = tf.convert_to_tensor(ids, table.key_dtype)
    with tf.compat.v1.name_scope(name, "embedding_lookup"):
        if get_model_mode() == ModelMode.INFERENCE or table.value_dtype.is_integer:
            rows = tf.stop_gradient(table.lookup(ids))
        else:
            rows = mark_lookup(table, ids, table.layer.call(ids, training=True))
            rows = noting_use(table.restrict_policy, ids, rows)
            table.trainable_store[name or "embedding_lookup"] = table.saveable
        return _result(limit_norm(rows, max_norm), table, return_trainable)


embedding_lookup_unique = embedding_lookup  # Repeated ids are always merged.


def _pooled(
    rows: Tensor, weights: Tensor, bag_numbers: Tensor, bag_count: Tensor, combiner: str
) -> Tensor:
    """Combine the weighted rows that have the same bag number. An empty bag gives zeros."""
    combiner = combiner or "mean"
    check_combiner(combiner)
    if weights is None:
        weights = tf.ones_like(rows[:, :1])
    else:
        weights = tf.cast(weights, rows.dtype)[:, None]
    sums = tf.math.unsorted_segment_sum(rows * weights, bag_numbers, bag_count)
    if combiner == "sum":
        return sums
    terms = weights if combiner == "mean" else weights**2
    totals = tf.math.unsorted_segment_sum(terms, bag_numbers, bag_count)
    totals = tf.where(tf.equal(totals, 0), 1.0, totals)
    return sums / (totals if combiner == "mean" else tf.sqrt(totals))


def _sparse(given: Tensor) -> tf.SparseTensor:
    if isinstance(given, tf.RaggedTensor):
        return given.to_sparse()
    if not isinstance(given, tf.SparseTensor):
        raise TypeError(
            f"Got a {type(given).__name__}. Pass ids and weights as tf.SparseTensor or "
            "tf.RaggedTensor."
        )
    return given


def _flat_weights(ids: tf.SparseTensor, weights: Tensor) -> Tensor:
    """Return one weight for each id, or None."""
    if weights is None:
        return None
    values = _sparse(weights).values
    values.shape.assert_is_compatible_with(ids.values.shape)
    return values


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
        sp_ids: A sparse or ragged matrix, with a bag of ids in each row.
        sp_weights: A weight ``w`` for each id, or None for ones.
        combiner: ``"sum"`` gives ``sum(w * row)``. ``"mean"`` divides that by ``sum(w)``, and
            ``"sqrtn"`` by ``sqrt(sum(w * w))``.

    Example:
        >>> table, bags = v1.Variable(initializer=1.0), tf.ragged.constant([[7, 8], [9]], tf.int64)
        >>> rows = v1.embedding_lookup_sparse(table, bags.to_sparse(), None, combiner="sum")
        >>> rows.numpy().tolist()
        [[2.0], [1.0]]
    """
    sp_ids = _sparse(sp_ids)
    weights = _flat_weights(sp_ids, sp_weights)
    table = _single_table(params)
    rows = embedding_lookup(table, sp_ids.values, name=name, max_norm=max_norm)
    bag_numbers = sp_ids.indices[:, 0]
    bag_count = tf.maximum(tf.reduce_max(bag_numbers), -1) + 1  # With no ids, it is 0.
    pooled = _pooled(rows, weights, bag_numbers, bag_count, combiner)
    return _result(pooled, table, return_trainable)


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
        sparse_ids: A sparse or ragged tensor of two or more axes.
        sparse_weights: Their weights. Unless bags are summed, ids whose weight is not positive are
            left out.
        default_id: The id whose row an empty bag gives. Without one, it gives zeros.

    Example:
        >>> table, bags = v1.Variable(initializer=1.0), tf.ragged.constant([[7, 8], []], tf.int64)
        >>> v1.safe_embedding_lookup_sparse(table, bags.to_sparse()).numpy().tolist()
        [[1.0], [0.0]]
    """
    table = _single_table(embedding_weights)
    sparse_ids = _sparse(sparse_ids)
    weights = _flat_weights(sparse_ids, sparse_weights)
    ids = sparse_ids.values

    # Number the bags through all axes but the last, in row-major order.
    bags_shape = sparse_ids.dense_shape[:-1]
    strides = tf.math.cumprod(bags_shape, exclusive=True, reverse=True)
    bag_numbers = tf.reduce_sum(sparse_ids.indices[:, :-1] * strides, 1)
    bag_count = tf.reduce_prod(bags_shape)

    if weights is not None and combiner != "sum":
        is_positive = weights > 0
        ids = tf.boolean_mask(ids, is_positive)
        bag_numbers = tf.boolean_mask(bag_numbers, is_positive)
        weights = tf.boolean_mask(weights, is_positive)

    if default_id is not None:  # Put it into each empty bag.
        sizes = tf.math.unsorted_segment_sum(tf.ones_like(bag_numbers), bag_numbers, bag_count)
        empty_bags = tf.where(tf.equal(sizes, 0))[:, 0]
        default_ids = tf.fill(tf.shape(empty_bags), tf.constant(default_id, ids.dtype))
        ids = tf.concat([ids, default_ids], 0)
        bag_numbers = tf.concat([bag_numbers, empty_bags], 0)
        if weights is not None:
            weights = tf.concat([weights, tf.ones_like(empty_bags, weights.dtype)], 0)

    rows = embedding_lookup(table, ids, name=name, max_norm=max_norm)
    pooled = _pooled(rows, weights, bag_numbers, bag_count, combiner)
    pooled = tf.reshape(pooled, tf.concat([bags_shape, [table.dim]], 0))
    pooled.set_shape(sparse_ids.shape[:-1].concatenate([table.dim]))
    return _result(pooled, table, return_trainable)
