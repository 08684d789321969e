"""Running processors: what they are given, their state, and the record of their steps."""
