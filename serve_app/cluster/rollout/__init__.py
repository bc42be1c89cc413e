"""Changing a running application. `controller/rollout.py` decides; this connects it to Ray Serve.

Runs in the builder, the controller, gateways and hosts. May import every package but `cli`.
"""
