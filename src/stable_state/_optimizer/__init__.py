"""`stabilize`, its formats and checkpoints, and the functions that are used beside it."""
