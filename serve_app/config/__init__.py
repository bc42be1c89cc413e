"""The settings schema, and reading it from Serve config files."""
