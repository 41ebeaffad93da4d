"""From a data set's rows to a model's inputs."""
