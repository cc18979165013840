"""`make bench`: the product, through its real command, beside its rivals and the hardware's limit."""
