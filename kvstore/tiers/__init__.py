"""Where the service keeps blocks. Each tier below host memory is a `LowerTier`."""
