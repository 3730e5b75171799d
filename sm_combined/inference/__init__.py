"""Ratios, limits and tests computed from a fit, on arrays."""
