"""Compiled loops. Python validates; kernels only compute.

Every kernel is serial, allocates nothing and releases the GIL. Callers spread ranges over threads.
"""
