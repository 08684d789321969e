"""The one writer of versions."""
