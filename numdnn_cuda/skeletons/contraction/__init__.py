"""The implicit matrix product, on each tier."""
