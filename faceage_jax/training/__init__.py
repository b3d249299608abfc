"""Fitting weights: the objective, the step, the loop and its checkpoints."""
