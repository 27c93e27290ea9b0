"""Small random models of real architectures."""
