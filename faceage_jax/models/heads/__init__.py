"""From features to a distribution over ages. Every file here is imported, so a head need only register itself."""
