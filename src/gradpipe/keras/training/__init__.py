"""The wrapper on JAX and PyTorch, which takes each step on the host."""
