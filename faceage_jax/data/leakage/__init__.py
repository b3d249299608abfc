"""Keeps each photo and each person on one side of a split, across data sets and models.

Read `graph` first. Its near-copies come from `perceptual_hash`, `search` and `near_copies`. Then read `seen`, for what
a model has trained on, and `training_sets`, for a run with several data sets.
"""
