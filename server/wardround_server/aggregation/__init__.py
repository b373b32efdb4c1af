"""What the sites hold, and sums over their replies."""
