"""From the frames as they were read to a sequence that any method can take."""
