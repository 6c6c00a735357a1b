"""What batch, group and layer norm share."""
