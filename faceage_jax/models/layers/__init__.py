"""Holds the layers that backbones and heads share.

Read `basic` and `norms` first. `windows`, `attention` and `padded_attention` (for GPUs) serve the transformers, and
`grouped_conv`, `channel_attention` and `soft_trees` serve CA-XTree.
"""
