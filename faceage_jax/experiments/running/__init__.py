"""Running a plan: training, scoring, pooling folds and calibrating."""
