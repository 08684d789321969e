"""A whole step in NumPy, for front ends that call out of their framework to take it."""
