"""Colour, geometric and compositing augmentations of training frames, on NumPy arrays."""
