"""Which scans a list, a table or a folder names, and which of them are held out. No voxel is read."""
