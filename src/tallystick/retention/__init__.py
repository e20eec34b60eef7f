"""Forgetting, and being able to show that it was lawful."""
