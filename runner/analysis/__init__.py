"""Turns stored results into tables, findings and the report."""
