"""SGD on chunks that are seen once each. Nothing can be proven of it, so it has no driver."""
