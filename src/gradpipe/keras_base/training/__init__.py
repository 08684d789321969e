"""The wrapper's settings and state, and stock optimizers as tables see them."""
