"""Drift records as text, HTML, errors and warnings."""
