"""Copies of PyTorch models that serve without gradpipe."""
