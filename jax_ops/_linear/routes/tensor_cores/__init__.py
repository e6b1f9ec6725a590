"""The route whose matmuls are this package's own. `route.py` explains it."""
