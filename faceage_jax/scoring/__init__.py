"""Turns estimates into calibrated answers, scores and a report. Nothing here imports JAX.

For scores, read `predictions`, `metrics`, `uncertainty`, `headline` and `report` in that order. For what a model stores
about its own errors, read `calibration`, `challenge`, `out_of_distribution`, and then `correction` and `age_limits`.
`old_prints` corrects scans, `suspicion` finds wrong labels, and `pages` fills the HTML templates.
"""
