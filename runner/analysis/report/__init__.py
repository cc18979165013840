"""report.html: one file that opens offline. The only code that imports matplotlib and Jinja."""
