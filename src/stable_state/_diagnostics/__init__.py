"""`explain`, `audit` and `watch`, which report on a program without changing it."""
