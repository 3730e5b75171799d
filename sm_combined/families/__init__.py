"""Distributions of a response given its linear predictor, the gamma effect integrated out."""
