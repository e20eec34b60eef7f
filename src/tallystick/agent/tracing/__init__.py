"""Runs and OpenTelemetry in one process. Nothing here is imported until the program has a tracer provider."""
