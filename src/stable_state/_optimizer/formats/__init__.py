"""The formats that state and weights are stored in, and the rounding into them."""
