"""What one training run does. ``loop.py`` is the place to start reading."""
