"""Tries the settings against the cluster and a sample of real events, and says what to change."""
