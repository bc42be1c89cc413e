"""Keys' limits, the queue, the choice of a replica, migration and quarantine.

Runs in the gateway. May import `protocol`, `policy`, `metrics`, `config` and `core`.
"""
