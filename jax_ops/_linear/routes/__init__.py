"""The ways to compute a job, from the fastest to the most general: tensor cores, XLA, partitioner."""
