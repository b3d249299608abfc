"""Building blocks that backbones and heads share."""
