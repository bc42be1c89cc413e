"""Everything that touches Ray or ZeroMQ."""
