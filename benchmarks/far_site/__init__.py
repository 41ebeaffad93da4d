"""What makes a model work at a far site: the ingredients of training, and `adapt`."""
