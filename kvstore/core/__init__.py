"""Keys, namespaces, results, the index and the interfaces. It imports no other folder."""
