"""Numbered versions of a whole model, for both front ends (`docs/serving.md`)."""
