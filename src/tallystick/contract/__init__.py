"""What a record is: types, vocabularies, limits, the charter. No I/O."""
