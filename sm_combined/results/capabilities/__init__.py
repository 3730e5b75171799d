"""The public members of results, in groups that stand alone.

A capability is a class with docstrings, signatures and no state. Its methods pass their `Context`
to a function in ``sm_combined.results``. It inherits from `HasContext` alone and uses no member of
another capability, so a class of results can list any selection of them.
"""
