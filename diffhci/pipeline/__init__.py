"""The public jobs, a file each."""
