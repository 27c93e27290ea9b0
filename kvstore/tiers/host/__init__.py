"""Host memory: the arena that engines map."""
