"""The few things that differ between JAX and PyTorch."""
