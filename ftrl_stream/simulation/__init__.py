"""Seeded traffic with known true probabilities, and the demo that runs on it."""
