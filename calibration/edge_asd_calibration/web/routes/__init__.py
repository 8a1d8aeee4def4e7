"""The JSON API under /api. Docstrings of routes and models are published in the OpenAPI schema."""
