"""Pupils, masks, propagation, the detector and planet responses."""
