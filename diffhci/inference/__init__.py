"""Priors, NumPyro models and samplers for orbit and flux."""
