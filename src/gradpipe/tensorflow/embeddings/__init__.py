"""Keras's layers whose rows are in tables."""
