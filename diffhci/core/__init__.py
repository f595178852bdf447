"""Sky conventions, frames, the likelihood map and resampling."""
