"""Giving values another type: the operations on one leaf, and `enforce` for whole trees."""
