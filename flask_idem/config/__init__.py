"""Settings and options, each declared once, and the terms that they come to."""
