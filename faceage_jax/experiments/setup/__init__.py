"""Turns a command's arguments into a checked plan and its workdir.

Start with `resolve`, which calls the rest. `load_config` builds the config, `identity` says what makes two runs the
same, and `workdir` stores that. `plan` opens the data, and the weights from `starting_point`. `machine` and `dry_run`
fit a run to the devices.
"""
