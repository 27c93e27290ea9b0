"""The service's sockets and routes. It assembles a node from its tiers."""
