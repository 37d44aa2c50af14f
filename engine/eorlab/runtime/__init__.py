"""Runtime support: dask workers, memory limits, devices and resumable step generators."""
