"""New samples made of more than one scan."""
