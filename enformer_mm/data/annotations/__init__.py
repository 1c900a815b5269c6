"""Readers of one image's annotation: a mask file, or an annotation tool's shapes."""
