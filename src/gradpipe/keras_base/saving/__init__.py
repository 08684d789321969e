"""Tables in Keras's files, and versions of a model."""
