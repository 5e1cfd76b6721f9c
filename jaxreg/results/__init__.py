"""The result of a fit and the ways it is shown."""
