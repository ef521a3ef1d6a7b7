"""One attempt, from its reservation to its outcome. Nothing here needs a request."""
