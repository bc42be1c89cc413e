"""A load generator, benchmarks and a scaling simulator. They reach a server over HTTP only."""
