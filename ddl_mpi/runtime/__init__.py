"""What a process runs on: kernels and their cache, threads, launchers and the MPI world."""
