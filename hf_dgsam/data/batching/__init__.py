"""From a data set's rows to batches of a model's inputs."""
