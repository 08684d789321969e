"""What TensorFlow's layers of many named fields share."""

from __future__ import annotations

from typing import Any

from gradpipe.keras_base.layers.field_layers import BaseFieldLayers
from gradpipe.tables.table import AnyTable
from gradpipe.tensorflow.embeddings.layers import DynamicEmbedding, DynamicEmbeddingBag
from gradpipe.tensorflow.graph import plain_python

from .table_layer import IdLayer


class FieldLayers(IdLayer, BaseFieldLayers[AnyTable]):
    embedding_class = DynamicEmbedding
    bag_class = DynamicEmbeddingBag
    __call__ = plain_python(BaseFieldLayers.__call__)

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: object) -> Any:
        """Show the fields to ``tf.train.Checkpoint``, which does not look into a layer's lists."""
        children = super()._trackable_children(save_type, **kwargs)
        if save_type != "savedmodel":
            children |= {f"field_{layer.name}": layer for layer in self.field_layers}
        return children
