"""The ways to compute a job. From the fastest on, they are tensor_cores, xla and partitioner."""
