"""Compiled loops, with the threads and the memory that they use.

Python validates; kernels only compute. They allocate nothing and release the GIL. A kernel that
covers a batch takes all of its fields at once, and spreads them over a team of threads itself.
"""
