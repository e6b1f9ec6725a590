"""What the operators on frames and labels share."""
