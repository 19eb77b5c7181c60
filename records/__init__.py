"""What runs leave behind: the journal, the timing history and timing files."""
