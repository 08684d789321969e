"""The one loader of versions."""
