"""Pure JAX. Every array has the datasets, called lanes, on its last axis."""
