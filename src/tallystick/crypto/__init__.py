"""Canonical bytes, keys, trust, pseudonyms, Merkle proofs and checkpoints. No I/O."""
