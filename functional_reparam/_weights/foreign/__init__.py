"""Links that do not follow the protocol, as transforms that do."""
