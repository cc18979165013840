"""The typed records that a sweep stores, and the layout of outputs/."""
