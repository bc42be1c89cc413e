"""The Batch API: a file of requests, run as preemptible work.

Runs in the gateway. May import `api.http`, `jobs` and `frontend`, but no other API format.
"""
