"""Lightning integration and run management."""
