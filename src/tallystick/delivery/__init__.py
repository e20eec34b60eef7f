"""Getting records to a log."""
