"""Finding the nodes of a cluster."""
