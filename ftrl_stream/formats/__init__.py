"""Files and byte layouts: events in, snapshots and checkpoints out."""
