"""Writes report.html, a single file that opens offline. Only this package imports matplotlib and Jinja."""
