"""What a run asks its model, on which rows, and how the answers are stored."""
