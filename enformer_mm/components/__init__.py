"""Base classes and components shared by both plugins: encoders, datasets, metrics and TTA."""

import enformer_mm.compat  # noqa: F401 - must come before anything of mmseg or mmpretrain
