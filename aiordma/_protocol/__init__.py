"""The wire protocol, free of sockets and event loops. docs/wire-format.md describes it."""
