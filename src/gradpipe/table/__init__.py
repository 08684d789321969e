"""Hash-table embeddings on NumPy and Numba. Internal: use the names in `gradpipe`."""
