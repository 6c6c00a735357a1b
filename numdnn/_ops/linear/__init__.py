"""The fully connected layer, which is a 1×1 convolution."""
