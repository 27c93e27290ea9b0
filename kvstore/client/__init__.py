"""The gRPC clients, and the engine's end of the session."""
