"""The fully connected layer, which is a matrix product."""
