"""Kepler's equation, orbital elements and planets."""
