"""From what users hold to a `Problem`, and back. All errors about arguments are raised here."""
