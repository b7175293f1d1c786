"""What `cellfuse inspect` and `cellfuse bench` find out about a model."""
