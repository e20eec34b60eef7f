"""Judgements on receipts, runs and bundles. No I/O: the time and the trust are handed in."""
