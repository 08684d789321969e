"""Gradient processors, written once for both frameworks. Internal: use `gradpipe`'s names."""
