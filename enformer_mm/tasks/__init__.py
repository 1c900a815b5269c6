"""The segmentation and classification tasks, and model metadata. Nothing here imports torch."""
