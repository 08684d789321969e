"""What is in a version's files: `docs/checkpoints.md` describes it."""
