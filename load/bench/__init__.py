"""One-command benchmarks. Each starts its own servers on loopback and stops them."""
