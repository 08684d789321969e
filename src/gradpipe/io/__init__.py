"""Tables in files: checkpoints, TFRA's shards, and static copies for export."""
