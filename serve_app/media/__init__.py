"""Image files, and what an image becomes in each family of models.

Runs in the gateway, the worker and the command line, with no torch. May import `models` and below.
"""
