"""Small random models of real architectures, and the demo on a real one."""
