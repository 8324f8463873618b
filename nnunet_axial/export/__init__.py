"""Models packed to run elsewhere."""
