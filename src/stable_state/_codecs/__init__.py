"""The formats that optimizer state and weights are stored in, and the choice among them."""
