"""Arrays in, numbers and pages out."""
