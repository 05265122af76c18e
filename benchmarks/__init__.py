"""aiordma beside its peers and floors. Run with ``nox -s bench``; see docs/performance.md."""
