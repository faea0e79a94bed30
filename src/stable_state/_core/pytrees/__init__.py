"""The types and paths of leaves, the differences between trees, and the cast rules."""
