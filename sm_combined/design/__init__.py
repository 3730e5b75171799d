"""From a formula and a table, or from arrays, to checked design matrices."""
