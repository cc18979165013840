"""A whole sweep as people write it without runner. These scripts import nothing of runner's."""
