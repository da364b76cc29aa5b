"""Array libraries, devices and the matrix type. Nothing outside this package touches CuPy."""
