"""Ways to take a bounded step toward the optimum. None decides to stop, and none calls another."""
