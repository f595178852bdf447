"""Staged fits of the optical model."""
