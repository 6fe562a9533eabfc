"""Inspections and advice, as far as they need no framework."""
