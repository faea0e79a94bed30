"""`stabilize`. Start reading at `update.update_state`."""
