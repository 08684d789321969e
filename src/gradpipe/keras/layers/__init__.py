"""The layers on JAX and PyTorch, which take ids as bytes."""
