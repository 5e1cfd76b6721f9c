"""Linear models solved on the host by factorizing their design, with nothing large copied."""
