"""The search for planets along orbits, through several epochs."""
