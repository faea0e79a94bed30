"""`memory`, which asks the compiler how much memory a step will take."""
