"""What jaxreg learns from, and does to, the traced program of a function."""
