"""HTML reports, plots and terminal tables."""
