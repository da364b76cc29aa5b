"""What users pass, checked and turned into a data set."""
