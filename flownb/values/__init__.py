"""Values: fingerprints, pickling and aliases, and which library a type belongs to."""
