"""The store whose rows are on a Redis or Valkey server."""
