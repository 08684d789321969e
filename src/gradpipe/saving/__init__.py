"""Tables and whole models in files (`docs/checkpoints.md`, `docs/serving.md`)."""
