"""Calling a user's step or branch, and passing leaves that are not arrays through JAX."""
