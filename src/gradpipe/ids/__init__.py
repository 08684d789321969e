"""What counts as an id, and the batch that a layer call makes of its input."""
