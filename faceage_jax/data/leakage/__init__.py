"""Keeping each photo and each person on one side of a split, across data sets and models."""
