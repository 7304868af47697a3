"""MONAI transforms: keys, metadata, randomness and records around the models."""
