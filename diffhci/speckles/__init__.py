"""Empirical models of the speckles, a file each."""
