"""Heads turn features into a distribution over ages. Each module registers one head.

Read `softmax` first, because `mean_variance`, `prior` and `ordinal` build on it. `forest` is independent of them.
"""
