"""Runs one program on many devices and hosts.

Read `hosts`, then `mesh`, then `interrupts`. `gpus` and `hlo` serve `faceage plan`, which compiles without running.
"""
