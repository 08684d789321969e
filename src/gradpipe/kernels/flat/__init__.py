"""Loops over the rows of many fields at once, which lie one field after another.

``starts[0]`` says where each field's ids begin, and ``starts[1]`` its floats. ``dims`` has each
field's width. A task takes a run of ids, which may reach over several fields.
"""
