"""A table's contents as named arrays, whole or as the changes since some moment.

Writing: `capture` fixes a moment, and `arrays` turns rows and counts into `chunks`.
Reading: `loading` checks chunks and fills a table, and `following` applies them to a live one.
"""
