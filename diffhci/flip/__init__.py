"""Fits of the optical model to the starlight: marginalised, and as published."""
