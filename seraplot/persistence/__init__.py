"""Records of arrays and JSON, in files that are written atomically and read without running code."""
