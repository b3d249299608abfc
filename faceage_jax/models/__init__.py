"""Defines the networks, each of which is a backbone and a head.

Read `interface`, `model` and `registry` first, and then one head and one backbone. `weights` and `pretrained` handle
the arrays, `target` and `precision` adapt a network to the device, and `code_digest` identifies a user's part.
"""
