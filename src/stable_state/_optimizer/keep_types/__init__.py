"""The inner layer of `stabilize`, which keeps the types of the state. Start at `layer`."""
