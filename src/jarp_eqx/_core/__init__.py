"""What all the rest is built on: arrays, metadata, skeletons, paths and bounds."""
