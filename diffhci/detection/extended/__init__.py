"""Discs and galaxies: their light is found, fitted through the method, and taken out of the frames."""
