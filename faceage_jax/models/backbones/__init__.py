"""From an image to features. Every file here is imported, so a backbone need only register itself."""
