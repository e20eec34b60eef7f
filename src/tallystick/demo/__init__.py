"""An invoice-exception agent against a ledger service in a second process, and generated runs for the console."""
