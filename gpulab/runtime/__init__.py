"""Ways to run programs: CUDA graphs, launching and memory."""
