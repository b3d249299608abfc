"""Using trained weights: estimates, explanations and export."""
