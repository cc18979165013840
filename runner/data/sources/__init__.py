"""Reading data files, published or the user's own, without torch. Both parent and child use it."""
