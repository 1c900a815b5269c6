"""Conversion of probability maps to lesions and outlines, and detection of the field of view."""
