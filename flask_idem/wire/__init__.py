"""Reading requests and writing responses. Nothing here runs SQL."""
