"""Association of per-frame detections into tracks, and of tracks into findings."""
