"""Which optimizer owns the state in a table, also in graph mode."""

from __future__ import annotations

import tensorflow as tf

from gradpipe.keras_base.training.owners import Owners, StateOwner, shared_owner
from gradpipe.tensorflow.graph import in_session_graph

_OWNERS = ("gradpipe_owners",)  # A collection. It is a tuple, so that a MetaGraph leaves it out.


def owner_of(optimizer: object) -> StateOwner:
    """Give every wrapper around an optimizer the same. In another graph, its state is another."""
    if not in_session_graph():
        return shared_owner(optimizer)
    with tf.init_scope():
        collection = tf.compat.v1.get_collection_ref(_OWNERS)
    if not collection:
        collection.append(Owners())
    return shared_owner(optimizer, collection[0])
