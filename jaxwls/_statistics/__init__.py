"""What can be said about a solution. Nothing here knows of platforms or of kinds of array."""
