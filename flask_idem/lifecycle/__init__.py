"""Takes one attempt from its reservation to its outcome. Nothing here reads a request."""
