"""What wraps a solve: a model's own start, the global search, and shared parameters."""
