"""What both layers of `stabilize` need in order to call an optimizer on other leaves."""
