"""Decoding photos, and detecting and aligning faces. `prepare` and `predict` share all of it."""
