"""The outer layer of `stabilize`, which trains in fewer than 32 bits. Start at `layer`."""
