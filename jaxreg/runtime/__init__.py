"""The host side of a fit: precision, tiles, threads and retries."""
