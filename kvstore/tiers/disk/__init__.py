"""The disk tier: this machine's own drives, between host memory and Redis."""
