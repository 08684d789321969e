"""TFRA's public names that have no counterpart, each with what to use."""

from __future__ import annotations

from collections.abc import Mapping

_REDIS = "Use DynamicEmbedding(dim, table=gp.RedisTable(...))."
_HKV = "Keras keeps rows on the host. Leave kv_creator out, and bound them with restrict()."
_SHARDED = "Use MultiWorkerMirroredStrategy, with gradpipe.tensorflow.ShardedTable."
_PLACEHOLDER = "Use trainable_wrapper_filter(variables) to tell tables from other variables."
_NO_PATCH = "Leave the call out: DynamicEmbeddingOptimizer does all that is needed."
_RESTORE = "Use variable.table.restore(path), or a Saver with a var_list."
_FILES = "Use variable.table.save(path) and restore(path), or gp.Table.from_tfra for TFRA's files."
_EXPORT = "Use model.save_weights, and gradpipe.tensorflow.to_static(model) for serving."

IN_PACKAGE = {
    "CuckooHashTable": "Use Variable, or tf.lookup.experimental.MutableHashTable.",
    "KVCreator": "Leave kv_creator out. For rows elsewhere, use gp.RedisTable or gp.OnDisk.",
    **dict.fromkeys(("RedisTable", "RedisTableConfig", "RedisTableCreator"), _REDIS),
    **dict.fromkeys(
        ("HkvHashTable", "HkvHashTableConfig", "HkvHashTableCreator", "HkvEvictStrategy"), _HKV
    ),
    **dict.fromkeys(("TrainableWrapper", "DEResourceVariable", "GraphKeys"), _PLACEHOLDER),
    "DistributedVariableWrapper": _SHARDED,
    **dict.fromkeys(("create_slots", "patch_on_tf", "patch_on_tf_save_restore"), _NO_PATCH),
    **dict.fromkeys(("warm_start", "WarmStartHook"), _RESTORE),
    "train": "Use tf.train.Checkpoint or tf.compat.v1.train.Saver, which both save tables.",
    "math": "Use tf.sparse.segment_sum, tf.sparse.fill_empty_rows and tf.sparse.reshape.",
    "data_flow": "Use tf.dynamic_partition and tf.dynamic_stitch.",
    "ragged_embedding_ops": "Use embedding_lookup_sparse and its safe form, on ragged ids.",
    "python": "Use the names of gradpipe.tensorflow.v1 itself.",
}
IN_KERAS = {"callbacks": "Use ModelCheckpoint with save_weights_only=True.", "models": _EXPORT}
IN_LAYERS = {
    "FieldWiseEmbedding": "Use gradpipe.tensorflow.DynamicFeatures.",
    "HvdAllToAllEmbedding": _SHARDED,
    "LayerNormalization": "Use tf.keras.layers.LayerNormalization.",
}
IN_SHADOW_OPS = {"HvdVariable": _SHARDED}
IN_VARIABLE = {
    **dict.fromkeys(("save_to_file_system", "load_from_file_system"), _FILES),
    "load_from_file_system_with_restore_function": _FILES,
    "export_keys_and_scores": "Use variable.table.usage(variable.table.keys()).",
    "embedding_lookup": "Use embedding_lookup(variable, ids, return_trainable=True).",
    "size_ops": "Use size().",
    "resource_handle": "Use variable.table, which lives in Python.",
    **dict.fromkeys(
        ("verify_embedding_weights", "verify_embedding_param_weights"),
        "Leave the call out: a lookup checks its ids.",
    ),
}


def no_such(owner: str, name: str, remedies: Mapping[str, str]) -> AttributeError:
    remedy = f" {remedies[name]} See docs/migrating.md." if name in remedies else ""
    return AttributeError(f"{owner} has no {name}.{remedy}")
