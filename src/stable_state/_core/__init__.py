"""The types of leaves, the differences between trees, and the rules for repairing them."""
