"""The policy language: its schema, its layers, and the decision."""
