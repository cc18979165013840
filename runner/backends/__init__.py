"""All that depends on the framework, behind `Backend`."""
