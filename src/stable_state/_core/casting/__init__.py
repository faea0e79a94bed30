"""Casting leaves and trees to other types, and checking their values on the way."""
