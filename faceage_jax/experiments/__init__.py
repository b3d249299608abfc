"""From a config to results: one run, all folds, or a trained model's score."""
