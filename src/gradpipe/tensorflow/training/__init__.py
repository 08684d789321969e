"""The Keras optimizer wrapper, and how it runs processors and applies an update."""
