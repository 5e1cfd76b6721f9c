"""From the user's arrays, names and options to validated problems."""
