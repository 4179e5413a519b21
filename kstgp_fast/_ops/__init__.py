"""The operators, and the choice of route for a call. docs/architecture.md has the diagram."""
