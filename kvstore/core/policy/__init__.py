"""Eviction policies. A policy only ranks blocks: the index decides what may go."""
