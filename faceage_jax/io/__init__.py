"""Files, buckets and the model hub."""
