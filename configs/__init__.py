"""Holds a config for each model. Read `common`, which lists every field, and then any of the others."""
