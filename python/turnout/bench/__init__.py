"""What `turnout bench` measures, and how. Nothing here is public API."""
