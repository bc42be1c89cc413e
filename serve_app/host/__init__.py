"""A host, which holds GPUs and grants their memory, and the worker processes that it runs on them.

Runs in the host and its workers. May import `worker`, `engines`, `sizing` and all that they may. Not Ray.
"""
