"""Matrix products, with any batch and strides."""
