"""Turns a config into results. Read `setup` first, then `running`, then `comparing`."""
