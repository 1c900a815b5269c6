"""Training: the runner, its data loaders and hooks, and multi-process launching."""
