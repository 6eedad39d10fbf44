"""Replicas, in process and over HTTP."""
