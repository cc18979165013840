"""From stored samples to batches on the device."""
