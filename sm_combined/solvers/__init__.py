"""The mixed-model equations: the designs X and Z, the prior precision Q, and their solvers."""
