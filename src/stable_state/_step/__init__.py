"""Calling a user's step or branch: its arguments, its output and its non-array leaves."""
