"""Copies of Keras models that serve without gradpipe."""
