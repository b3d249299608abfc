"""Runs each `faceage` command and prints its result.

Read `flags` first. Each command has a module of its name with a function `run`, except that `train` also runs
`evaluate` and `calibrate`. `ctrl_c` applies to all commands, and the other modules format or draw results.
"""
