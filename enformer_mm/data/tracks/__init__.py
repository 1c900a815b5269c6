"""Readers of box tracks, one per format. A track is a polyp's boxes, with one id across frames."""
