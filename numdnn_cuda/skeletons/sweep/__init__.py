"""How threads share out channels and items, and reduce over those that share a channel or a row."""
