"""A bundle's report.html."""
