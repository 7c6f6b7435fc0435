"""What the methods that trace roads step by step share: batched search, ground-truth queries and two-stage training."""
