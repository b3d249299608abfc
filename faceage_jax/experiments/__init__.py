"""Turns a config into results. Read `setup` first, then `running`, then `comparing`.

`sweep` and `cross_dataset` build on all three.
"""
