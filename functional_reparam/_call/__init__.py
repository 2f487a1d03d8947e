"""What happens around one forward."""
