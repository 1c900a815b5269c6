"""Model files and run directories: discovery, reading, writing and migration."""
