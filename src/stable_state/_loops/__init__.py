"""The drop-in loops and branches, and `settle`."""
