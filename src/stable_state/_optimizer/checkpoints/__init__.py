"""Reading state that any setting or release has saved. Start at `convert.convert_state`."""
