"""Training a PyTorch model on several workers."""
