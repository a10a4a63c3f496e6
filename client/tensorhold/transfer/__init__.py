"""Moving tensors between sources, services and live state."""
