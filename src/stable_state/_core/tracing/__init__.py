"""Tracing a function without running it, and following the data flow of the result."""
