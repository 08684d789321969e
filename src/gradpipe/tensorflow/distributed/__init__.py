"""Training a Keras model on several workers."""
