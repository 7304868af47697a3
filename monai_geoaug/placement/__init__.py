"""Where an image lies in a model: its tie, and the grid that is believed."""
