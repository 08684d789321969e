"""The PyTorch optimizer wrapper, and how it runs processors and applies an update."""
