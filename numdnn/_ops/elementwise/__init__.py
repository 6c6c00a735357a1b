"""Activations, and changes of memory order and dtype."""
