"""What several families share, laid out as a family is."""
