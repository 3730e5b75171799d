"""Marginal log-likelihoods with their exact first and second derivatives."""
