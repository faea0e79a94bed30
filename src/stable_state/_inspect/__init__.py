"""Tools that only look: `explain`, `audit` and `watch`."""
