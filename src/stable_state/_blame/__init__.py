"""From a drifted output back to the source line that changed it."""
