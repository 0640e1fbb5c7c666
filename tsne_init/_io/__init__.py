"""Every stored format, and its migrations."""
