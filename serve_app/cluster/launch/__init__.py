"""Starting and stopping a private Ray, and the limits on its proxies' connections.

Runs in the command line. May import the rest of `cluster`, `config` and `core`.
"""
