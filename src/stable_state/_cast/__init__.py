"""Casting leaves and trees to other types, and checking or rounding their values on the way."""
