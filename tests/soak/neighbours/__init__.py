"""What runs in a bad neighbour's process. `neighbour_faults.py` starts each, and says when."""
