"""Redis as a lower tier: one server, Sentinel or Cluster."""
