"""Follows a view's writes, so that the key's record commits with them or ahead of them."""
