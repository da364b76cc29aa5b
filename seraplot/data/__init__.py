"""Training data as partitions: in memory, on disk, streamed to a device, or on Dask workers."""
