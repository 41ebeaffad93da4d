"""What step rules and objectives work with."""
