"""The configuration schema, and the loader of its YAML file."""
