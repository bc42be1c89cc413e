"""Deployment files, and the programs that write the derived ones."""
