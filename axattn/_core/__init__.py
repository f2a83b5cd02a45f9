"""What all layers share: the problem description, argument checks, dropout and launch plans."""
