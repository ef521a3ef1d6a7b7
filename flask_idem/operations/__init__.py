"""What an operator can ask and do. The commands are thin shells over this."""
