"""Errors and warnings, and the search for the source line that they point to."""
