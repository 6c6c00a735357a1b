"""Inference on 8-bit integers."""
