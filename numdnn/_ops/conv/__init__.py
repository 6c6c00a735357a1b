"""Convolution, its gradients, and transposed convolution."""
