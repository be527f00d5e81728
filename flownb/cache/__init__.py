"""Keys, the rules for reuse, the store of results, the journal and the history."""
