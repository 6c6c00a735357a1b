"""What happens to a result between the accumulator and memory."""
