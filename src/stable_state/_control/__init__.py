"""Drop-in loops and branches, `stabilize_step` and `settle`."""
