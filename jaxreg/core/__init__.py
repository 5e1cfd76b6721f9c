"""The types that every other part of jaxreg speaks."""
