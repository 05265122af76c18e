"""The verbs transport."""
