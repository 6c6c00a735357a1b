"""The inner loop of dense convolutions, their gradients and the recurrent layers."""
