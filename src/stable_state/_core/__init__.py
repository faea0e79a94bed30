"""What every part shares: types of leaves, tracing, casting, messages and calling a step."""
