"""Fits a model's weights.

Read `step` and `optimizer`, then `loop`. The loop uses `checkpoints`, `selection`, and `monitor` with its `events`.
`teacher` computes the soft targets for distillation.
"""
