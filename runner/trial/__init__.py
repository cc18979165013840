"""One trial, inside its own process."""
