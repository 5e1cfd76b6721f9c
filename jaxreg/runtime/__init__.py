"""The host side of a fit: routes, tiles, threads and retries."""
