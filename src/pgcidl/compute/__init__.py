"""Private. Running encoders and jobs on devices, threads, processes or a cluster."""
