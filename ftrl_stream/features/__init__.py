"""From the bytes of an event to its ID, its time and its hashed tokens."""
