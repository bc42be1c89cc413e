"""The Ray Serve deployments and the launcher.

Runs in every process that Ray starts. May import every package but `cli`. Only it imports Ray.
"""
