"""Covariance structures of the normal effects."""
