"""The Batch API: a file of requests, run on spare capacity.

Runs in the gateway. May import `api.http`, `jobs` and `frontend`, but no other API format.
"""
