"""Padding, alone and as a part of a convolution."""
