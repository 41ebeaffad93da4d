"""What images and arrays share: checking and decoding files, and augmentation."""
