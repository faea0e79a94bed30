"""How optimizer state and weights are stored, and which leaves can bear narrow storage."""
