"""Loading, overriding, validating, comparing, serializing and converting configs."""
