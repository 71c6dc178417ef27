"""Keys and values outside the device's cache: snapshots, swapping and the disk tier."""
