"""The engine with no weights, for tests, benchmarks and rehearsals.

Runs in the worker. May import what `engines` may.
"""

from serve_app.engines.simulated.engine import SimulatedEngine

__all__ = ["SimulatedEngine"]
