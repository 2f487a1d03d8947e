"""Channels that can only be removed together: finding them, masking them and cutting them out."""
