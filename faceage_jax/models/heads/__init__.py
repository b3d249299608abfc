"""Heads, which turn features into a distribution over ages. Each file here is imported, and registers its head."""
