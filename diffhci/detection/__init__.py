"""From any way of removing starlight to a calibrated map, candidates and limits."""
