"""Derivatives of a smooth or smoothed objective over all rows, and the Newton step that they give."""
