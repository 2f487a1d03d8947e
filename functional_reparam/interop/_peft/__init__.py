"""peft's adapter files."""
