"""A `Variable` in stock operations, for graphs that run without gradpipe."""
