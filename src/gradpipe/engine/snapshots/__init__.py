"""A table's contents as named arrays, whole or as the changes since some moment."""
