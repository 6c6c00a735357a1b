"""Gathering along an axis by indices, as an embedding does."""
