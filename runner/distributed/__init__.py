"""How the processes of one trial talk to each other."""
