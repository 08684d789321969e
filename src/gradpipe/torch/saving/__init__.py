"""Tables in PyTorch's own files, and versions of a PyTorch model."""
