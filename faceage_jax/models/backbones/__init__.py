"""Backbones turn an image into features. Every module here is imported, so a backbone only has to register itself.

Read `siglip`, `resnext`, `swin`, `abc_branch` and `abc_swin` in that order. The `*_weights` modules convert weights.
"""
