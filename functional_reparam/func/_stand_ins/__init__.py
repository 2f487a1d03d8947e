"""Stand-ins for the operators that torch gets wrong, or lacks, under its function transforms."""
