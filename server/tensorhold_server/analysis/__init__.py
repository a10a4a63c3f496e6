"""Looking at the elements of stored tensors."""
