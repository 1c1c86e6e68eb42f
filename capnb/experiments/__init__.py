"""The recorded experiments: running those that are missing, and weighing their evidence."""
