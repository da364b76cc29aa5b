"""Losses and penalties. They see scores and coefficients, never X."""
