"""How much Dice a small U-Net gains from each augmentation. Run it with ``python -m benchmarks.accuracy``."""
