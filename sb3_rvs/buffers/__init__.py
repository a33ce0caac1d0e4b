"""Replay buffers that draw batches from a dataset by index arithmetic."""
