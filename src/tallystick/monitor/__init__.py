"""Figures and alerts that are kept up to date as a log grows, and the ways they leave it."""
