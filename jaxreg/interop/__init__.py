"""Faces for what users already have: formulas and tables."""
