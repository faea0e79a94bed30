"""Planning the memory of a step, and `fuse_backward`, which lowers it."""
