"""Writes the report, one HTML file that opens offline. Jinja fills in its text, and plotly.js its charts."""
