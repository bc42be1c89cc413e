"""Every metric's name, unit and labels.

Runs in every process. May import `core`.
"""
