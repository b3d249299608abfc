"""Runs a plan, or applies a trained model to another data set.

Read `one_run`, then `fold_results`, then `all_folds`. `score_model`, `recalibrate` and `label_audit` need no plan.
`ood_check` fits and applies the out-of-distribution check.
"""
