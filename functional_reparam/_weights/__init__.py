"""From originals to weights, and back."""
