"""`fuse_backward`, which rewrites the jaxpr of a training step. Start at `transform`."""
