"""The four public models: parameters, fitted attributes, warnings and the choice of solver."""
