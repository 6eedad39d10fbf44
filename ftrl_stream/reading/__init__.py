"""Brings topics and files to the join, in step with each other."""
