"""Tables in Keras's own files, and versions of a Keras model."""
