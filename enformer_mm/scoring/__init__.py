"""Metrics and statistics on NumPy arrays. Nothing here imports torch or OpenMMLab."""
