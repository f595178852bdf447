"""The forward model from stars, wavefronts and orbits to pixels."""
