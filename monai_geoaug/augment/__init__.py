"""From a located scan to deformed images, free of MONAI's dictionaries."""
